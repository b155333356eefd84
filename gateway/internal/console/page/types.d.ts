// What the console reads of the REST API. 64-bit integers come as strings.

interface Percentiles { p50: number; p95: number; p99: number; max: number }
type Stages = { [stage: string]: number };

interface RequestRecord {
  route: string; prefill_worker: string; decode_worker: string; answered_by: string; reason: string; trace_id: string;
  ttft_ms: number; predicted_ttft_ms?: number; stages_ms?: Stages; itl_ms?: Percentiles;
  kv_bytes: string; preemptions: number; migrations: number; device_ms?: number; energy_joules?: number; joules_per_token?: number;
  fallbacks: string[]; warnings: string[]; throttled_workers: string[]; borrowed_workers: string[];
}

interface Usage { prompt_tokens: number; completion_tokens: number; cached_tokens: number }

interface RequestSummary {
  request_id: string; arrived: string; model: string; class: string; outcome: string; error: string; duration_ms: number;
  usage?: Usage; record?: RequestRecord; gaps_ms: number[]; gaps_per_value: number;
  key: string; result: string; left_workers: string[];
}

interface RequestList { requests: RequestSummary[]; matched: number; complete_since: string }

interface Distribution {
  count: number; percentiles_ms?: Percentiles; objective_ms?: number; met?: boolean; bounds_ms: number[]; bins: number[];
}
interface Diagnosis { stage: string; share: number; cause: string; advice: string; requests: number; stages_ms: Stages }

interface RequestCounts { arrived: number; ok: number; late: number; cancelled: number; invalid: number; refused: number; failed: number }
interface ActivityInterval { start: string; seconds: number; ttft_ms?: Percentiles; itl_ms?: Percentiles; requests: RequestCounts }

interface ClassActivity {
  class: string; ttft: Distribution; itl: Distribution; diagnosis?: Diagnosis; requests: RequestCounts; intervals: ActivityInterval[];
}

interface Finding { severity: "critical" | "warning"; text: string; model: string; class: string; result: string }

interface WorkerEvent {
  at: string; ended?: string; worker: string; role: string; model: string; kind: string; cause: string;
  moved_requests: number; failed_requests: number; request_ids: string[];
}

/** What the cards of latencies need of a class. */
type Latencies = Pick<ClassActivity, "class" | "ttft" | "itl" | "diagnosis">;

interface Activity extends Latencies {
  window_seconds: number; since: string; until: string; waiting: number;
  findings: Finding[]; classes: ClassActivity[]; worker_events: WorkerEvent[]; models: string[];
}

interface UsageOfKey {
  key: string; requests: number; limited_requests: number; prompt_tokens: number; cached_tokens: number; generated_tokens: number;
  device_seconds: number; energy_joules: number;
}
interface UsageReport { since: string; keys: UsageOfKey[] }

/** The page's filters, by their names in its URL. An empty one has its default. */
interface Filters { model: string; class: string; window: string; request: string; key: string; outcome: string; order: string }

interface GPUReading {
  uuid: string; name: string; throttled?: boolean; throttle_reasons: string[];
  memory_used_bytes?: number; memory_total_bytes?: number; busy_ratio?: number; sm_ratio?: number; bandwidth_ratio?: number;
  power_watts?: number; temperature_celsius?: number;
}

interface FleetWorker {
  id: string; role: string; model: string; placement: string; simulated: boolean; draining: string; gpus: GPUReading[];
  restarts: number; last_error: string;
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
