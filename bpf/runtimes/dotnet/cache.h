// Cache of frames, unwind rules and code heaps, for code that the .NET runtime never frees.
#pragma once

#include "bpf/core/cache.h"
#include "bpf/runtimes/common/code_records.h"

#define DOTNET_CACHE_ENTRIES 16384

enum dotnet_key_kind {
	DOTNET_KEY_RETURN_ADDRESS,
	DOTNET_KEY_METHOD,
	DOTNET_KEY_MODULE,
	DOTNET_KEY_HEAP,
};

DEFINE_CACHE(dotnet_cache, struct dotnet_cache_entry, DOTNET_CACHE_ENTRIES)

static __always_inline __u64 dotnet_make_key(struct walk *w, enum dotnet_key_kind kind,
					     __u64 address)
{
	return hash_word(w->process_key, address << 2 | kind);
}

// Returns whether `key` is cached. Overwrites w->dotnet.entry even on a miss.
static __always_inline bool dotnet_cache_lookup(struct walk *w, __u64 key)
{
	const struct dotnet_cache_entry *cached = dotnet_cache_at(key);
	if (!cached)
		return false;
	cache_copy(&w->dotnet.entry, cached, sizeof(*cached));
	return w->dotnet.entry.key == key;
}

// Caches w->dotnet.entry under `key`, unless the current code can be freed.
BPF_GLOBAL_FUNC int dotnet_cache_insert(struct walk *w, __u64 key)
{
	struct dotnet_cache_entry *cached = dotnet_cache_at(key);
	if (!w || !cached || !w->dotnet.is_permanent || has_pending_page_copies())
		return 0;
	w->dotnet.entry.key = key;
	cache_copy(cached, &w->dotnet.entry, sizeof(*cached));
	return 0;
}
