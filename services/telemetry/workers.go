package telemetry

import (
	"slices"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/host/gpu"
)

// Workers is a Prometheus collector of the state that workers report. A worker and its gateways both use it,
// so that they export the same series.
type Workers func() []*batonv1.Worker

// Describe implements prometheus.Collector. It describes nothing, which makes the collector unchecked, because series come and go.
func (Workers) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (list Workers) Collect(to chan<- prometheus.Metric) {
	seen := map[string]bool{}
	for _, w := range list() {
		// A duplicate series would fail the whole scrape.
		if seen[w.GetId()] {
			continue
		}
		seen[w.GetId()] = true
		s := seriesWriter{to: to}.with("worker", w.GetId()).with("model", w.GetModel()).with("role", w.GetRole())
		s.load(w)
		s.work(w)
		for _, g := range w.GetGpus() {
			s.with("uuid", g.GetUuid()).with("gpu", g.GetName()).gpu(g)
		}
	}
}

// seriesWriter emits metrics that share a set of labels.
type seriesWriter struct {
	to            chan<- prometheus.Metric
	names, values []string
}

// with returns a writer that has one more label.
func (s seriesWriter) with(name, value string) seriesWriter {
	return seriesWriter{s.to, append(slices.Clip(s.names), name), append(slices.Clip(s.values), value)}
}

func (s seriesWriter) write(kind prometheus.ValueType, name, help string, value float64) {
	description := prometheus.NewDesc("baton_"+name, help, s.names, nil)
	metric, err := prometheus.NewConstMetric(description, kind, value, s.values...)
	if err != nil {
		metric = prometheus.NewInvalidMetric(description, err)
	}
	s.to <- metric
}

func (s seriesWriter) gauge(name, help string, value float64) {
	s.write(prometheus.GaugeValue, name, help, value)
}

func (s seriesWriter) counter(name, help string, value float64) {
	s.write(prometheus.CounterValue, name+"_total", help, value)
}

// optionalGauge emits nothing for a nil value.
func (s seriesWriter) optionalGauge(name, help string, value *float64) {
	if value != nil {
		s.gauge(name, help, *value)
	}
}

func (s seriesWriter) boolGauge(name, help string, set bool) {
	value := 0.0
	if set {
		value = 1
	}
	s.gauge(name, help, value)
}

func (s seriesWriter) load(w *batonv1.Worker) {
	load := w.GetLoad()
	capacity := w.GetCapacity()
	s.gauge("worker_waiting", "Sequences without a slot.", float64(load.GetWaiting()))
	s.gauge("worker_running", "Sequences with a slot.", float64(load.GetRunning()))
	s.gauge("worker_borrowed", "Sequences of the other role's phase, with a slot or without.", float64(load.GetBorrowed()))
	s.gauge("worker_slots", "Sequences that the engine holds at most.", float64(capacity.GetSlots()))
	s.gauge("worker_backlog_tokens", "Prompt tokens that are yet to be computed.", float64(load.GetBacklogTokens()))
	kvUsage := float64(load.GetReservedKvTokens()) / float64(max(1, capacity.GetKvTokens()))
	s.gauge("worker_kv_usage_ratio", "Share of the KV space that is reserved.", kvUsage)
	store := func(tier string, used, size int64) {
		s.with("tier", tier).gauge("worker_cache_bytes", "Bytes of the block store in use.", float64(used))
		s.with("tier", tier).gauge("worker_cache_capacity_bytes", "Size of the block store.", float64(size))
	}
	if server := w.GetServer(); server != nil {
		s.optionalGauge("engine_waiting", "Requests in the queue of the server beside the worker, by its own count.", server.Waiting)
		s.optionalGauge("engine_running", "Requests that the server is running.", server.Running)
		s.optionalGauge("engine_kv_usage_ratio", "Share of the server's KV space in use.", server.KvUsageRatio)
	} else {
		store("memory", load.GetCachedBytes(), capacity.GetStoreBytes())
		if capacity.GetDiskBytes() > 0 {
			store("disk", load.GetDiskBytes(), capacity.GetDiskBytes())
		}
	}
	s.gauge("worker_ready_seconds", "Time from the worker's start until it was warm.", w.GetReadySeconds())
	s.boolGauge("worker_draining", "1 if the worker takes no new work, since it is stopping or its GPU has failed.", w.GetDraining() != "")
	s.boolGauge("worker_simulated", "1 if the worker's figures come from a timing model.", w.GetSimulated())
}

func (s seriesWriter) work(w *batonv1.Worker) {
	counters := w.GetCounters()
	rates := w.GetRates()
	tokens := func(kind string, count int64, rate float64) {
		s.with("kind", kind).counter("worker_tokens", "Tokens that the worker computed.", float64(count))
		s.with("kind", kind).gauge("worker_tokens_per_second", "Tokens a second over the last minute.", rate)
	}
	tokens("prompt", counters.GetPromptTokens(), rates.GetPromptTokensPerSecond())
	tokens("generated", counters.GetGeneratedTokens(), rates.GetGeneratedTokensPerSecond())
	s.gauge("worker_tokens_per_minute_per_device", "Tokens of the worker's role in the last minute, for each of its devices.",
		rates.GetTokensPerMinutePerDevice())
	if rates != nil {
		s.optionalGauge("worker_joules_per_token", "All energy of its GPUs in the last minute, for each token of its role.",
			rates.JoulesPerToken)
	}
	// An external engine (vLLM or SGLang) does not report the remaining counters.
	if w.GetServer() != nil {
		return
	}
	s.counter("worker_borrowed_sequences", "Sequences of the other role's phase that the worker took.",
		float64(counters.GetBorrowedSequences()))
	s.counter("worker_steps", "Decode steps.", float64(counters.GetSteps()))
	s.counter("worker_step_sequences", "Sequences of all decode steps; divided by the steps, the batch size.",
		float64(counters.GetStepSequences()))
	s.counter("worker_engine_seconds", "Time spent in engine calls.", counters.GetEngineSeconds())
	s.counter("worker_export_seconds", "Time spent copying KV out of the engine.", counters.GetExportSeconds())
	s.counter("worker_sampling_seconds", "Time spent sampling.", counters.GetSamplingSeconds())
	s.counter("worker_skipped_export_tokens", "Tokens whose KV was not cached, to keep an ITL objective.",
		float64(counters.GetSkippedExportTokens()))
	sources := map[string]*batonv1.Moved{"hand_off": counters.GetHandOff(), "peer": counters.GetPeer(), "disk": counters.GetDisk()}
	for source, moved := range sources {
		s.with("source", source).counter("kv_transfer_bytes", "KV that came to the worker.", float64(moved.GetBytes()))
		s.with("source", source).counter("kv_transfer_seconds", "Time that KV took to come, hidden behind prefill or not.", moved.GetSeconds())
	}
}

func (s seriesWriter) gpu(g *batonv1.GPU) {
	s.optionalGauge("gpu_memory_capacity_bytes", "GPU memory.", g.MemoryTotalBytes)
	s.optionalGauge("gpu_memory_used_bytes", "GPU memory in use.", g.MemoryUsedBytes)
	s.optionalGauge("gpu_busy_ratio", "Share of time in which any kernel ran.", g.BusyRatio)
	s.optionalGauge("gpu_memory_busy_ratio", "Share of time in which memory was accessed.", g.MemoryBusyRatio)
	s.optionalGauge("gpu_sm_ratio", "Share of the SMs in use.", g.SmRatio)
	s.optionalGauge("gpu_bandwidth_ratio", "Share of the memory bandwidth in use.", g.BandwidthRatio)
	s.optionalGauge("gpu_power_watts", "Power drawn.", g.PowerWatts)
	s.optionalGauge("gpu_power_limit_watts", "Power allowed.", g.PowerLimitWatts)
	s.optionalGauge("gpu_temperature_celsius", "Temperature of the chip.", g.TemperatureCelsius)
	s.with("clock", "sm").optionalGauge("gpu_clock_hertz", "Present clock.", g.SmClockHertz)
	s.with("clock", "memory").optionalGauge("gpu_clock_hertz", "Present clock.", g.MemoryClockHertz)
	s.optionalGauge("gpu_max_sm_clock_hertz", "Highest SM clock.", g.MaxSmClockHertz)
	link := func(name string, transmit, receive *float64) {
		const metric, help = "gpu_link_bytes_per_second", "Traffic on PCIe or NVLink."
		s.with("link", name).with("direction", "transmit").optionalGauge(metric, help, transmit)
		s.with("link", name).with("direction", "receive").optionalGauge(metric, help, receive)
	}
	link("pcie", g.PcieTransmitBytesPerSecond, g.PcieReceiveBytesPerSecond)
	link("nvlink", g.NvlinkTransmitBytesPerSecond, g.NvlinkReceiveBytesPerSecond)
	if g.EnergyJoules != nil {
		s.counter("gpu_energy_joules", "Energy since the worker started.", g.GetEnergyJoules())
	}
	if g.Throttled != nil {
		s.boolGauge("gpu_throttled", "1 if the GPU is slowed enough for the router to avoid it.", g.GetThrottled())
		for _, reason := range gpu.ThrottleReasons() {
			active := slices.Contains(g.GetThrottleReasons(), reason)
			s.with("reason", reason).boolGauge("gpu_throttle_reason", "1 if the clocks are lowered for this reason.", active)
		}
	}
	for xid, count := range g.GetXids() {
		s.with("xid", strconv.Itoa(int(xid))).counter("gpu_xid_errors", "XID errors since the worker started.", float64(count))
	}
}
