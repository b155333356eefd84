// What the console reads of the REST API. 64-bit integers come as strings.

interface Percentiles { p50: number; p95: number; p99: number; max: number }
type Stages = { [stage: string]: number };

interface RequestRecord {
  route: string; prefill_worker: string; decode_worker: string; answered_by: string; reason: string; trace_id: string;
  ttft_ms: number; predicted_ttft_ms?: number; stages_ms?: Stages; itl_ms?: Percentiles;
  kv_bytes: string; preemptions: number; joules_per_token?: number;
  fallbacks: string[]; warnings: string[]; throttled_workers: string[]; borrowed_workers: string[];
}

interface Usage { prompt_tokens: number; completion_tokens: number; cached_tokens: number }

interface RequestSummary {
  request_id: string; arrived: string; model: string; class: string; outcome: string; error: string; duration_ms: number;
  usage?: Usage; record?: RequestRecord; gaps_ms: number[]; gaps_per_value: number;
}

interface Distribution {
  count: number; percentiles_ms?: Percentiles; objective_ms?: number; met?: boolean; bounds_ms: number[]; bins: number[];
}
interface Diagnosis { stage: string; share: number; cause: string; advice: string; requests: number; stages_ms: Stages }

interface Activity {
  class: string; ttft: Distribution; itl: Distribution; diagnosis?: Diagnosis;
  waiting: number; longest_wait_ms: number; unanswered: number; longest_unanswered_ms: number;
  recent: RequestSummary[]; slowest: RequestSummary[];
}

interface GPUReading {
  uuid: string; name: string; throttled?: boolean; throttle_reasons: string[];
  memory_used_bytes?: number; memory_total_bytes?: number; busy_ratio?: number; sm_ratio?: number; bandwidth_ratio?: number;
  power_watts?: number; temperature_celsius?: number;
}

interface FleetWorker {
  id: string; role: string; model: string; placement: string; simulated: boolean; draining: string; gpus: GPUReading[];
  capacity?: { kv_tokens: number; store_bytes: string };
  load?: { running: number; waiting: number; borrowed: number; reserved_kv_tokens: number; cached_bytes: string };
  rates?: { prompt_tokens_per_second: number; generated_tokens_per_second: number; joules_per_token?: number };
}

interface FleetStatus {
  workers: FleetWorker[];
  replicas: { model: string; role: string; ready: number; desired: number }[];
  gpu_advice: { name: string; suits: string }[];
}

interface StreamLine {
  error?: { message: string };
  result?: { request_id: string; delta?: { text: string; reasoning: string } };
}

// Browsers have had this since 2022, and Debian's TypeScript is older.
type TimedSignals = typeof AbortSignal & { timeout(ms: number): AbortSignal };
