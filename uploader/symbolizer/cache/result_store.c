#include "uploader/symbolizer/cache/result_store.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/sorted.h"
#include "common/text.h"
#include "uploader/symbolizer/core/demangle.h"

int cache_key_compute(const struct buffer *description, struct cache_key *ret)
{
	XXH128_hash_t hash = XXH3_128bits(description->data, description->size);
	*ret = (struct cache_key){ hash.low64, hash.high64 };
	return description->failed ? -ENOMEM : 0;
}

void result_block_deinit(struct result_block *b)
{
	free(b->addresses);
	free(b->results);
	free(b->frames);
	free(b->strings);
	free(b->text);
	*b = (struct result_block){};
}

void result_store_deinit(struct result_store *s)
{
	vec_foreach(block, &s->blocks)
		result_block_deinit(block);
	vec_deinit(&s->blocks);
	vec_deinit(&s->entries);
	*s = (struct result_store){};
}

// Before finalize_strings(), `is_plain` marks a string as the name of a Go function.
static void mark_go_function_names(struct result_block *b)
{
	for (const struct lookup_result *a = b->results; a < b->results + b->count; a++)
		for (size_t i = 0; a->is_go && i < a->frame_count; i++)
			b->strings[b->frames[a->first_frame + i].function].is_plain = true;
}

static bool format_display_name(const char *name, bool is_go, struct buffer *out)
{
	out->size = 0;
	return is_go ? go_append_display_name(out, name) : demangle(name, out);
}

static int finalize_strings(struct interner *strings, bool no_demangle, struct result_block *b)
{
	_cleanup_(buffer_deinit) struct buffer readable = {};
	struct buffer *text = &strings->bytes;
	for (uint32_t id = 0; id < b->string_count; id++) {
		struct interner_key key = strings->keys.items[id];
		struct result_string s = { key.offset, key.offset, key.size };
		if (!no_demangle && format_display_name((const char *)text->data + key.offset,
							b->strings[id].is_plain, &readable)) {
			s.display_offset = text->size;
			s.display_size = readable.size;
			buffer_append(text, readable.data, readable.size);
			buffer_append(text, "", 1);
		}
		if (text->failed || readable.failed || text->size > UINT32_MAX)
			return -ENOMEM;
		s.is_plain = text_is_plain(text->data + s.display_offset, s.display_size);
		b->strings[id] = s;
	}
	b->text_size = text->size;
	b->text = (char *)take_ptr(&text->data);
	return 0;
}

int result_block_finalize(struct lookup *l, bool no_demangle, struct result_block *ret)
{
	*ret = (struct result_block){
		.count = l->count,
		.frame_count = l->frames.count,
		.string_count = interner_count(&l->strings),
		.addresses = calloc(l->count, sizeof(*ret->addresses)),
		.results = take_ptr(&l->results),
		.frames = take_ptr(&l->frames.items),
		.strings = calloc(interner_count(&l->strings), sizeof(*ret->strings)),
	};
	if (l->failed || !ret->addresses || !ret->strings)
		return -ENOMEM;
	memcpy(ret->addresses, l->addresses, l->count * sizeof(*l->addresses));
	mark_go_function_names(ret);
	return finalize_strings(&l->strings, no_demangle, ret);
}

int result_store_add(struct result_store *s, struct result_block *block)
{
	if (vec_reserve(&s->entries, block->count) < 0 || vec_push(&s->blocks, *block) < 0)
		return -ENOMEM;
	// Merges from the highest address down, so that each existing entry moves once.
	struct result_store_entry *entries = s->entries.items;
	size_t unmoved_count = s->entries.count;
	for (uint32_t i = block->count; i-- > 0;) {
		size_t position = sorted_lower_bound(entries, unmoved_count, sizeof(*entries),
						     block->addresses[i]);
		if (position < unmoved_count)
			memmove(entries + position + i + 1, entries + position,
				(unmoved_count - position) * sizeof(*entries));
		entries[position + i] =
			(struct result_store_entry){ block->addresses[i], s->blocks.count - 1, i };
		unmoved_count = position;
	}
	s->entries.count += block->count;
	s->memory += 256 + block->text_size + block->frame_count * sizeof(*block->frames) +
		     block->string_count * sizeof(*block->strings) +
		     block->count *
			     (8 + sizeof(struct lookup_result) + sizeof(struct result_store_entry));
	*block = (struct result_block){};
	return 0;
}

void query_deinit(struct query *q)
{
	vec_deinit(&q->addresses);
	vec_deinit(&q->results);
	vec_deinit(&q->missing);
}

// Returns the index of the first entry, from `entry_index` on, that is at or above `address`.
static size_t seek_entry(const struct result_store *s, size_t entry_index, uint64_t address)
{
	for (size_t steps = 0;
	     entry_index < s->entries.count && s->entries.items[entry_index].address < address;
	     entry_index++)
		if (++steps == 16)
			return vec_lower_bound(&s->entries, address);
	return entry_index;
}

static struct query_result get_result(const struct result_store *s,
				      const struct result_store_entry *entry)
{
	const struct result_block *b = &s->blocks.items[entry->block];
	const struct lookup_result *a = &b->results[entry->index];
	return (struct query_result){ entry->address,
				      b,
				      a->frame_count ? b->frames + a->first_frame : NULL,
				      a->frame_count,
				      a->is_go,
				      a->is_dotnet,
				      a->function_offset_plus_one };
}

int result_store_query(const struct result_store *s, struct query *q)
{
	q->results.count = q->missing.count = 0;
	if (vec_sort_by_key(&q->addresses) < 0 ||
	    vec_reserve(&q->results, q->addresses.count) < 0 ||
	    vec_reserve(&q->missing, q->addresses.count) < 0)
		return -ENOMEM;
	q->results.count = q->addresses.count;
	size_t entry_index = 0;
	vec_foreach(request, &q->addresses) {
		entry_index = seek_entry(s, entry_index, request->address);
		bool is_cached = entry_index < s->entries.count &&
				 s->entries.items[entry_index].address == request->address;
		q->results.items[request->index] =
			is_cached ? get_result(s, &s->entries.items[entry_index])
				  : (struct query_result){ request->address };
		if (!is_cached &&
		    (request == q->addresses.items || request[-1].address != request->address))
			q->missing.items[q->missing.count++] = request->address;
	}
	return 0;
}
