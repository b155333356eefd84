package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/baton/baton/services/models/llamalib"
	"github.com/baton/baton/services/testkit"
)

// libraryFiles lists the shared libraries of the llama.cpp that the tests use.
func libraryFiles(t *testing.T) []string {
	matching := func(pattern string) []string {
		return testkit.Must(filepath.Glob(filepath.Join(testkit.Library(t), pattern)))
	}
	return slices.Concat(matching("libllama.*"), matching("libggml*"))
}

// useMirror gives the commands an empty cache, and a mirror whose archive for this machine holds the library in use.
func useMirror(t *testing.T) (mirror *testkit.Mirror, cacheDir string) {
	var entries []testkit.Entry
	for _, path := range libraryFiles(t) {
		entry := testkit.Entry{Name: filepath.Base(path)}
		entry.Link, _ = os.Readlink(path)
		if entry.Link == "" {
			entry.Content = testkit.Must(os.ReadFile(path))
		}
		entries = append(entries, entry)
	}
	mirror = testkit.NewMirror(t, func(backend string) []testkit.Entry {
		if backend == "cpu" || backend == "metal" {
			return entries
		}
		return nil
	})
	binary()
	cacheDir = t.TempDir()
	for name, value := range map[string]string{
		"BATON_LLAMA_LIB": "", "BATON_CACHE_DIR": cacheDir, "BATON_RELEASE_URL": mirror.URL, "BATON_RELEASE_DIGEST": mirror.ManifestSHA256(),
		// With no compiler or pip in reach, a failed download fails the test at once, and does not fall back to a long build.
		"PATH": "",
		// As under systemd, only the setting names a cache.
		"HOME": "", "XDG_CACHE_HOME": "",
	} {
		t.Setenv(name, value)
	}
	return mirror, cacheDir
}

func TestTwoInstallsAtOnceGiveOneReleaseThatServes(t *testing.T) {
	mirror, cacheDir := useMirror(t)
	first, second := start(t, "engine", "install"), start(t, "engine", "install", "--from=release")
	first.wantExit(0)
	second.wantExit(0)
	dir := strings.TrimSuffix(first.stdout.String(), "\n")
	if _, err := os.Stat(llamalib.File(dir, "llama")); err != nil || !strings.HasPrefix(dir, cacheDir) || second.stdout.String() != dir+"\n" {
		t.Errorf("they printed %q and %q", &first.stdout, &second.stdout)
	}
	testkit.WantText(t, start(t, "engine", "info").wantExit(0), dir, "llama.cpp 1.", "a prebuilt archive")
	_, s := up(t, "--model", testkit.Tiny{}.Write(t), "--split=always")
	s.wantRoute("split")
	if len(mirror.Downloads()) != 1 {
		t.Errorf("the downloads were %q", mirror.Downloads())
	}
}

// libraryFrom compiles a libllama from C. With wrapsReal set, every function that the source lacks comes from the real library.
func libraryFrom(t *testing.T, source string, wrapsReal bool) string {
	dir := t.TempDir()
	args := []string{"-shared", "-fPIC", "-o", llamalib.File(dir, "llama"), "-x", "c", "-"}
	if wrapsReal {
		for _, path := range libraryFiles(t) {
			if filepath.Base(path) != filepath.Base(llamalib.File(dir, "llama")) {
				check(t, os.Symlink(path, filepath.Join(dir, filepath.Base(path))))
			}
		}
		args = append(args, "-Wl,--no-as-needed", "-L"+testkit.Library(t), "-lllama", "-Wl,-rpath,"+testkit.Library(t))
	}
	compiler := exec.CommandContext(t.Context(), "cc", args...)
	compiler.Stdin, compiler.Stderr = strings.NewReader(source), t.Output()
	check(t, compiler.Run())
	return dir
}

func versioned(version string) string {
	return `const char *llama_version(void) { return "` + version + `"; }` + "\n"
}

func TestAnotherLibraryIsRefusedWithoutACrash(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	returning := func(function, words string) string {
		return "struct s { long w[" + words + "]; }; struct s " + function + "(void) { struct s zero = {0}; return zero; }"
	}
	const trapsOnLoad = `__attribute__((constructor)) static void start(void) { __builtin_trap(); }`
	largerModelParams := versioned("1.3.0") + returning("llama_model_default_params", "11")
	// Without --nats, the worker would join a `baton up` that runs on this machine, and say so.
	worker := []string{"worker", "--role=decode", "--model", model, "--nats=nats://" + unusedAddress(t)}
	for want, dir := range map[string]string{
		"it is version 2.0.0, and this Baton knows only 1.x":     libraryFrom(t, versioned("2.0.0"), true),
		"1.3.0, but its llama_model_params has 88 bytes, not 80": libraryFrom(t, largerModelParams, true),
		"its llama_model_params has other fields":                libraryFrom(t, returning("llama_model_default_params", "10"), true),
		"its llama_context_params has 800 bytes":                 libraryFrom(t, returning("llama_context_default_params", "100"), true),
		"llama_model_params cannot be read":                      libraryFrom(t, versioned("1.0.0"), false),
		"crashes when loaded":                                    libraryFrom(t, trapsOnLoad, false),
	} {
		for _, command := range [][]string{{"engine", "install"}, worker, {"demo", "--model", model}} {
			said := start(t, append(command, "--llama-lib", dir)...).wantExit(1)
			testkit.WantText(t, said, want, dir)
			if strings.Count(said, "\n") != 1 {
				t.Errorf("the refusal is not one line:\n%s", said)
			}
		}
	}
}

func TestALaterLibraryWithTheSameStructsServes(t *testing.T) {
	_, s := up(t, "--model", testkit.Tiny{}.Write(t), "--split=always", "--llama-lib", libraryFrom(t, versioned("1.7.2"), true))
	s.wantRoute("split")
	testkit.WantText(t, s.text("/baton/v1/workers"), "llama.cpp/1.7/")
}

func TestALibraryFromBefore1IsReplacedWithOneLineOfNotice(t *testing.T) {
	old := []string{
		libraryFrom(t, `const char *ggml_version(void) { return "0.12.0"; }`, false),
		libraryFrom(t, versioned("0.4.1"), false),
	}
	_, cacheDir := useMirror(t)
	start(t, "engine", "install").wantExit(0)
	for _, dir := range old {
		b := start(t, "engine", "install", "--llama-lib", dir)
		said := b.wantExit(0)
		testkit.WantText(t, said, "older than llama.cpp 1.0")
		if strings.Count(said, "\n") != 2 || !strings.HasPrefix(b.stdout.String(), cacheDir) {
			t.Errorf("it said:\n%s", said)
		}
	}
}
