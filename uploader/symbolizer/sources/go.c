#include "uploader/symbolizer/sources/go.h"

#include "common/binary/go/frames.h"

#define STRING_CACHE_SIZE 2048

struct go_symbols {
	const struct elf *elf;
	struct go_resolver resolver; // its table is NULL while memory is released
	int wrapper_kind;
};

// The table's strings have stable addresses, so caching their IDs by pointer avoids hashing them
// again.
struct cached_string {
	const char *text;
	uint32_t id;
};

int go_symbols_new(const struct elf *elf, struct go_symbols **ret)
{
	_cleanup_(go_table_freep) struct go_table *table = NULL;
	int r = go_table_new(elf, &table);
	if (r < 0)
		return r;
	*ret = calloc(1, sizeof(**ret));
	if (!*ret)
		return -ENOMEM;
	(*ret)->elf = elf;
	(*ret)->wrapper_kind = go_find_wrapper_kind(table);
	(*ret)->resolver.table = take_ptr(&table);
	return 0;
}

void go_symbols_release_memory(struct go_symbols *source)
{
	go_resolver_deinit(&source->resolver);
	go_table_free(source->resolver.table);
	source->resolver = (struct go_resolver){};
}

void go_symbols_free(struct go_symbols *source)
{
	if (source)
		go_symbols_release_memory(source);
	free(source);
}

static uint32_t add_string(struct lookup *l, struct cached_string *string_cache, const char *text)
{
	struct cached_string *slot = &string_cache[(uintptr_t)text / 8 % STRING_CACHE_SIZE];
	if (slot->text != text)
		*slot = (struct cached_string){ text, lookup_add_string(l, text, strlen(text)) };
	return slot->id;
}

int go_symbols_lookup(struct go_symbols *source, struct lookup *l)
{
	struct cached_string string_cache[STRING_CACHE_SIZE] = {};
	struct go_frame go_frames[GO_FRAMES_MAX];
	struct source_frame frames[GO_FRAMES_MAX];
	int r = source->resolver.table ? 0 : go_table_new(source->elf, &source->resolver.table);
	if (r < 0)
		return r;
	source->resolver.table->damaged = false;

	for (size_t i = 0; i < l->count; i++) {
		size_t count = go_resolve(&source->resolver, l->addresses[i], go_frames);
		for (size_t j = 0; j < count; j++)
			frames[j] = (struct source_frame){
				.function = add_string(l, string_cache, go_frames[j].function),
				.file = add_string(l, string_cache, go_frames[j].file),
				.line = go_frames[j].line,
				.start_line = go_frames[j].start_line,
				.is_wrapper = go_frames[j].kind == source->wrapper_kind,
			};
		if (count)
			lookup_set_result(l, i, frames, count);
	}
	if (source->resolver.table->out_of_memory)
		return -ENOMEM;
	return source->resolver.table->damaged ? -EBADMSG : 0;
}

size_t go_symbols_get_memory_usage(const struct go_symbols *source)
{
	const struct go_table *table = source->resolver.table;
	return table ? sizeof(*table) + table->region.memory : 0;
}
