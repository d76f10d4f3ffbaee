#include "recorder/consumer/kernel_module_symbols.h"

#define FUNCTIONS_MAX 65536
#define FUNCTIONS_PER_SWEEP 1024
#define PATH_SIZE (KERNEL_SYMBOL_BYTES + sizeof("[kernel] "))

struct kernel_function {
	struct spool_file spool;
	char path[];
};

void kernel_module_symbols_add_record(struct kernel_module_symbols *symbols,
				      const struct kernel_symbol_record *record)
{
	symbols->recent[symbols->received_count++ % RECENT_SYMBOL_RECORDS] = *record;
}

static const char *find_recent_symbol(const struct kernel_module_symbols *symbols, uint64_t address)
{
	for (size_t age = 1; age <= MIN(symbols->received_count, RECENT_SYMBOL_RECORDS); age++) {
		const struct kernel_symbol_record *record =
			&symbols->recent[(symbols->received_count - age) % RECENT_SYMBOL_RECORDS];
		if (record->address == address)
			return record->text;
	}
	return "";
}

// `text` is "function [module]", or "function" for code that the kernel generated.
static void format_path(const char *text, char ret[static PATH_SIZE])
{
	int length = strcspn(text, " ");
	const char *module = text[length]		 ? text + length + 1
			     : skip_prefix(text, "bpf_") ? "[bpf]"
							 : "[kernel]";
	snprintf(ret, PATH_SIZE, "%s %.*s", module, length, text);
}

static bool insert_function(struct kernel_module_symbols *symbols, struct kernel_function *function)
{
	uint32_t id;
	return vec_reserve(&symbols->functions, 1) == 0 &&
	       interner_add(&symbols->paths, function->path, strlen(function->path), &id) > 0 &&
	       vec_push(&symbols->functions, function) == 0;
}

struct spool_file *kernel_module_symbols_lookup(struct kernel_module_symbols *symbols,
						uint64_t address)
{
	const char *text = find_recent_symbol(symbols, address);
	if (!*text)
		return NULL;
	char path[PATH_SIZE];
	format_path(text, path);
	size_t length = strlen(path);
	uint32_t id;
	if (interner_find(&symbols->paths, path, length, &id))
		return &symbols->functions.items[id]->spool;

	symbols->miss_count++;
	_cleanup_free_ struct kernel_function *function = malloc(sizeof(*function) + length + 1);
	if (!function || symbols->functions.count >= FUNCTIONS_MAX)
		return NULL;
	memcpy(function->path, path, length + 1);
	function->spool = (struct spool_file){ { function->path, BUNDLE_FUNCTION }, true };
	return insert_function(symbols, function) ? &take_ptr(&function)->spool : NULL;
}

void kernel_module_symbols_sweep(struct kernel_module_symbols *symbols)
{
	size_t count = symbols->functions.count;
	if (symbols->miss_count < FUNCTIONS_PER_SWEEP)
		return;

	// Both containers retain their capacity, so reinserting a subset of the entries cannot
	// fail.
	interner_clear(&symbols->paths);
	symbols->functions.count = 0;
	for (size_t i = 0; i < count; i++) {
		struct kernel_function *function = symbols->functions.items[i];
		if (function->spool.reference_count)
			insert_function(symbols, function);
		else
			free(function);
	}
	symbols->miss_count = 0;
}
