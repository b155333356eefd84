// Package telemetry makes a Baton process observable: it exports traces over OTLP, serves Prometheus metrics
// and health probes, and provides a log writer that never blocks.
package telemetry

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"
)

const (
	scope = "baton"
	// flushTimeout keeps a trace collector that is down, or a log that nobody reads, from holding up a shutdown.
	flushTimeout = 2 * time.Second
)

// OpenTracer sets up trace export as the standard OTEL_* environment variables say. The tracer is nil if they ask
// for no traces, or for an exporter that Baton lacks. Call flush at shutdown to send the remaining spans.
func OpenTracer(ctx context.Context, service, instance string, log *slog.Logger) (_ trace.Tracer, flush func()) {
	otel.SetLogger(logr.FromSlogHandler(log.Handler()))
	exporter, err := newExporter(ctx)
	if err != nil {
		// This is not fatal, because the variables are often set for a whole host and meant for other programs.
		log.Warn("serving without traces", "error", err)
	}
	if exporter == nil || err != nil {
		return nil, func() {}
	}
	warnings := rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		warnings.Do(func() { log.Warn("cannot export traces; check the OTEL_* variables and the collector", "error", err) })
	}))
	attributes := []attribute.KeyValue{attribute.String("service.name", service)}
	if instance != "" {
		attributes = append(attributes, attribute.String("service.instance.id", instance))
	}
	// Later options take precedence, so the environment overrides the defaults.
	self, err := resource.New(ctx,
		resource.WithAttributes(attributes...), resource.WithHost(), resource.WithProcessPID(), resource.WithFromEnv())
	if err != nil {
		log.Warn("traces will lack some attributes; check OTEL_RESOURCE_ATTRIBUTES", "error", err)
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter), sdktrace.WithResource(self))
	return provider.Tracer(scope), func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			otel.Handle(err)
		}
	}
}

// newExporter returns nil if tracing is off.
func newExporter(ctx context.Context) (sdktrace.SpanExporter, error) {
	setting := func(name string) string { return strings.ToLower(strings.TrimSpace(os.Getenv(name))) }
	otlp := func(name string) string {
		return cmp.Or(setting("OTEL_EXPORTER_OTLP_TRACES_"+name), setting("OTEL_EXPORTER_OTLP_"+name))
	}
	kind := setting("OTEL_TRACES_EXPORTER")
	disabled := setting("OTEL_SDK_DISABLED") == "true" || kind == "none"
	unconfigured := kind == "" && otlp("ENDPOINT") == ""
	switch {
	case disabled || unconfigured:
		return nil, nil
	case kind != "" && !slices.Contains(strings.Split(strings.ReplaceAll(kind, " ", ""), ","), "otlp"):
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER must be otlp or none, not %q", kind)
	case otlp("ENDPOINT") != "" && !strings.Contains(otlp("ENDPOINT"), "://"):
		if otlp("PROTOCOL") == "grpc" {
			return otlptracegrpc.New(ctx, otlptracegrpc.WithEndpoint(otlp("ENDPOINT")))
		}
		// Given an endpoint that is no URL, the SDK would silently send to its default address.
		return nil, fmt.Errorf("the OTLP endpoint must be a URL, such as http://127.0.0.1:4318, not %q", otlp("ENDPOINT"))
	}
	switch protocol := otlp("PROTOCOL"); protocol {
	case "grpc":
		return otlptracegrpc.New(ctx)
	case "", "http/protobuf":
		return otlptracehttp.New(ctx)
	default:
		return nil, fmt.Errorf("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, not %q", protocol)
	}
}
