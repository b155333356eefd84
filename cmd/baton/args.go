package main

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/alecthomas/kong"
)

// `up` starts `baton worker`, and `compare` starts `baton up`. The parent fills in the child's command struct, and the functions
// in this file turn that struct back into arguments through kong's model of it. So a new flag reaches the child with no more code.

// flagsOf returns kong's flags for the fields of a struct. Unlike the real parser it reads no variables and no settings file.
func flagsOf[Flags any](target *Flags) []*kong.Flag {
	// Only a mistake in a struct's tags could make this panic.
	return kong.Must(target, tagVariables, kong.NoDefaultHelp()).Model.Flags
}

// defaults returns a struct of flags as an empty command line would leave it.
func defaults[Flags any]() Flags {
	var target Flags
	for _, flag := range flagsOf(&target) {
		if err := flag.Reset(); err != nil {
			panic(fmt.Sprintf("the default of --%s: %v", flag.Name, err))
		}
	}
	return target
}

// argsOf returns the arguments that give a struct of flags its values. Flags that have their default value are left out.
func argsOf[Flags any](values Flags) (args []string) {
	defaultFlags := flagsOf(new(defaults[Flags]()))
	for i, flag := range flagsOf(&values) {
		if !reflect.DeepEqual(flag.Target.Interface(), defaultFlags[i].Target.Interface()) {
			args = append(args, argsOfFlag(flag)...)
		}
	}
	return args
}

// parseArgs undoes argsOf.
func parseArgs[Flags any](args []string) (values Flags, err error) {
	_, err = kong.Must(&values, tagVariables, kong.NoDefaultHelp()).Parse(args)
	return values, err
}

// argsOfNamed returns the arguments for some of a struct's flags, even if they have their default value. Empty strings are left out.
func argsOfNamed[Flags any](values Flags, names ...string) (args []string) {
	flags := flagsOf(&values)
	for _, name := range names {
		flag := flags[slices.IndexFunc(flags, func(f *kong.Flag) bool { return f.Name == name })]
		if flag.Target.Interface() != "" {
			args = append(args, argsOfFlag(flag)...)
		}
	}
	return args
}

// argsOfFlag relies on each flag's type to print what it parses.
func argsOfFlag(flag *kong.Flag) []string {
	prefix := "--" + flag.Name + "="
	value := reflect.Indirect(flag.Target)
	_, printsItself := reflect.TypeAssert[fmt.Stringer](value)
	if printsItself || value.Kind() != reflect.Slice {
		return []string{prefix + fmt.Sprint(value.Interface())}
	}
	var args []string
	for _, item := range value.Seq2() {
		text := fmt.Sprint(item.Interface())
		if separator := flag.Tag.Sep; separator >= 0 {
			text = kong.JoinEscaped([]string{text}, separator)
		}
		args = append(args, prefix+text)
	}
	return args
}
