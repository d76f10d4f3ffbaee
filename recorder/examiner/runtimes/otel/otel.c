#include "recorder/examiner/runtimes/otel/otel.h"

#include "recorder/examiner/runtimes/common/symbols.h"
#include "recorder/examiner/runtimes/common/tls.h"

int otel_describe(struct table *t)
{
	if (!elf_find_segment_by_type(t->elf, PT_TLS))
		return 0;
	struct elf_symbol symbol;
	struct tls_variable variable;
	runtime_symbols_find(&t->exports, &(const char *){ "otel_thread_ctx_v1" }, 1, &symbol);
	int r = tls_find(t, &symbol, &variable);
	if (r < 0)
		return r == -ENOENT ? 0 : r;
	t->runtime = RUNTIME_OTEL;
	memcpy(t->layout, &variable, sizeof(variable));
	return 0;
}
