#include "recorder/examiner/runtimes/runtimes.h"

#include "bpf/abi/runtime_list.h"
#include "recorder/examiner/runtimes/dotnet/dotnet.h"
#include "recorder/examiner/runtimes/go/go.h"
#include "recorder/examiner/runtimes/unsupported.h"

// Each runtime defines NAME_describe(). For a file of that runtime, it sets t->runtime and
// t->layout, and may add a rule source. For any other file it returns 0 without effect.
#define DECLARE_DESCRIBE(id, name, ...) int name##_describe(struct table *t);
#define DESCRIBE_FUNCTION(id, name, ...) name##_describe,
EACH_RUNTIME(DECLARE_DESCRIBE)

int runtimes_add_rules(struct table *t)
{
	static int (*const runtimes[])(struct table *) = { EACH_RUNTIME(DESCRIBE_FUNCTION) };

	// An error from one runtime does not prevent the others from detecting the file.
	int r = runtime_symbols_read(t->elf, SHT_DYNSYM, &t->exports);
	for (size_t i = 0; i < ARRAY_SIZE(runtimes) && !t->runtime && r != -ENOMEM; i++)
		r = runtimes[i](t);
	if (!t->runtime)
		unsupported_runtime_describe(t);
	runtime_symbols_deinit(&t->exports);
	return r;
}

int runtimes_add_to_bundle(const struct elf *elf, struct elf_writer *w)
{
	return go_add_to_bundle(elf, w) ?: dotnet_add_to_bundle(elf, w);
}
