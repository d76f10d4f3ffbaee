// A service that puts each span's IDs in pprof labels. It serves its own requests, and prints the
// name, trace ID and span ID of each span that the SDK exports.
package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime/pprof"
	"syscall"
	"time"

	"go.opentelemetry.io/otel"
	sdk "go.opentelemetry.io/otel/sdk/trace"
)

type spanPrinter struct{}

func (spanPrinter) Shutdown(context.Context) error { return nil }

func (spanPrinter) ExportSpans(_ context.Context, spans []sdk.ReadOnlySpan) error {
	for _, span := range spans {
		fmt.Println(span.Name(), span.SpanContext().TraceID(), span.SpanContext().SpanID())
	}
	return nil
}

func getCPUTime() time.Duration {
	var usage syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func burn() {
	for end := getCPUTime() + 100*time.Millisecond; getCPUTime() < end; {
		for i := 0; i < 300000; i++ {
		}
	}
}

func pay(context.Context)     { burn() }
func browse(context.Context)  { burn() }
func hash(context.Context)    { burn() }
func outside(context.Context) { burn() }

func runInSpan(ctx context.Context, name string, work func(context.Context)) {
	ctx, span := otel.Tracer("shop").Start(ctx, name)
	defer span.End()
	ids := span.SpanContext()
	labels := pprof.Labels("trace_id", ids.TraceID().String(), "span_id", ids.SpanID().String(), "span_name", name)
	pprof.Do(ctx, labels, work)
}

func main() {
	otel.SetTracerProvider(sdk.NewTracerProvider(sdk.WithSyncer(spanPrinter{})))
	http.HandleFunc("/browse", func(_ http.ResponseWriter, r *http.Request) {
		runInSpan(r.Context(), "browse", browse)
	})
	http.HandleFunc("/pay", func(_ http.ResponseWriter, r *http.Request) {
		runInSpan(r.Context(), "pay", func(ctx context.Context) {
			runInSpan(ctx, "hash", hash)
			pay(ctx)
		})
	})
	server := httptest.NewServer(http.DefaultServeMux)
	for _, path := range []string{"/browse", "/pay"} {
		if _, err := server.Client().Get(server.URL + path); err != nil {
			panic(err)
		}
	}
	outside(context.Background())
}
