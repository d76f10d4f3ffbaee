// The thread-local variable of OpenTelemetry's thread context, for otel_context.c.
__thread __attribute__((aligned(64))) char neighbour[70] = { 1 };
__thread void *volatile otel_thread_ctx_v1;

void attach(void *record)
{
	neighbour[0]++;
	otel_thread_ctx_v1 = record;
}
