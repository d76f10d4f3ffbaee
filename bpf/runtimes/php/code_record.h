// Resolves a PHP call frame to a code record and a line. docs/spool-format.md specifies the record.
//
// The end of a request frees its code, and the next request allocates other code and other names at
// the same addresses. A record's key is therefore a hash of the names' contents, which also lets
// all workers of a pool share the record. An address identifies a function only within one request.
#pragma once

#include "bpf/abi/runtimes/php.h"
#include "bpf/runtimes/common/code_records.h"
#include "bpf/runtimes/common/interleave.h"
#include "format/runtimes/php.h"

#define PHP_WINDOW_BYTES 2048
#define PHP_TEXT_WORDS 16      // string data read along with the header
#define PHP_GLOBALS_BYTES 2048 // covers EG(exception_op)
#define PHP_STACK_BYTES (8 << 20)
#define PHP_FRAME_CACHE_ENTRIES 4096

struct php_scratch {
	struct interleave merge;
	__u8 window[PHP_WINDOW_BYTES + sizeof(struct php_execute_data)]; // copy of the VM stack
	union {
		struct php_function function;
		__u8 function_bytes[256 + 8];
	};
	struct php_string string;
	__u64 text[PHP_TEXT_WORDS];
};

DEFINE_LARGE_SCRATCH(php_scratch, struct php_scratch)

DEFINE_CACHE(php_frame_cache, struct php_cache_entry, PHP_FRAME_CACHE_ENTRIES)

// Reads a member of the zend_function that php_load_function() copied to the scratch space `s`.
#define PHP_MEMBER(s, type, offset) (*(type *)&(s)->function_bytes[(__u8)(offset)])

// Returns the number of bytes from `address` to the end of its page, clamped to [`min_size`,
// `max_size`].
static __always_inline __u64 php_get_read_size(__u64 address, __u64 min_size, __u64 max_size)
{
	__u64 size = PAGE_BYTES_MIN - address % PAGE_BYTES_MIN;
	size = size < min_size ? min_size : size;
	barrier_var(size);
	return size < max_size ? size : max_size;
}

// ---- Names

// Returns a hash of the contents of the zend_string at `address`, or 0 if it is unreadable.
BPF_GLOBAL_FUNC __u64 php_hash_string(struct walk *w, __u64 address)
{
	struct php_scratch *s = w ? php_scratch_get(w->context) : NULL;
	__u64 read_size =
		php_get_read_size(address, sizeof(s->string), sizeof(s->string) + sizeof(s->text));
	if (!s || user_read(&s->string, read_size, (void *)address))
		return 0;
	__u64 size = s->string.size, key = hash_word(settings.hash_seed, size);
	if (size > sizeof(s->text)) // PHP's hash is weak, but such long names are rare
		key = hash_word(hash_word(get_process_key(w), size), s->string.hash);
	if (size > read_size - sizeof(s->string)) {
		__u64 skipped = size > CODE_KEY_BYTES_MAX ? size - CODE_KEY_BYTES_MAX : 0;
		return hash_user_memory(w, key, address + sizeof(s->string) + skipped,
					size - skipped);
	}
	for (__u64 i = 0; i < PHP_TEXT_WORDS && 8 * i < size; i++) {
		__u64 remaining = size - 8 * i;
		key = hash_word(key,
				remaining < 8 ? s->text[i] << (64 - 8 * remaining) : s->text[i]);
	}
	return key;
}

// Appends the zend_string at `address` and a NUL, or only a NUL if `address` is 0 or unreadable.
// Returns false if it is unreadable.
static __always_inline bool php_put_string(struct walk *w, __u64 address)
{
	if (address && code_copy_string(w, address + sizeof(struct php_string)))
		return true;
	code_put(w, 0, 1);
	return !address;
}

// A page of opcache's shared memory is unreadable until the worker has faulted it in. An incomplete
// record is sent under a different key, so that the complete one is sent once it is readable.
static __always_inline __u64 php_send_code_record(struct walk *w, __u64 key, __u64 header,
						  __u64 name, __u64 class_name)
{
	code_begin(w, w->php.in_jit && w->php.cache_entry.oplines ? FRAME_PHP_JIT : FRAME_PHP);
	code_put(w, header, 5);
	int has_class = php_put_string(w, class_name);
	int is_complete = php_put_string(w, has_class ? name : 0) & has_class;
	is_complete &= php_put_string(w, w->php.cache_entry.oplines ? w->php.file_name : 0);
	if (is_complete)
		return code_send(w, key);
	w->php.is_cacheable = false;
	key = hash_word(key, code_available_bytes(w));
	return code_record_lookup(key) ?: code_send(w, key);
}

// Returns the kind of top-level code. Backtraces name an included file or an eval after the
// caller's ZEND_INCLUDE_OR_EVAL opline.
static __always_inline enum php_kind php_get_top_level_kind(const struct php_execute_data *call)
{
	struct php_opline opline;
	__u64 caller = call->previous;
	if (!caller || user_read(&opline, sizeof(opline), (void *)user_read_word(caller)) ||
	    opline.opcode != PHP_OP_INCLUDE_OR_EVAL)
		return PHP_MAIN;
	// The frame of an internal function has a stale opline from an earlier frame at its
	// address.
	__u8 type = user_read_word(
		user_read_word(caller + offsetof(struct php_execute_data, function)));
	return type == PHP_TYPE_INTERNAL ? PHP_MAIN : (__u8)opline.extended_value;
}

// Returns the serial number of the loaded function's code record, which is sent if necessary, or 0.
static __always_inline __u64 php_get_function_serial(struct walk *w, const struct php_layout *l)
{
	struct php_scratch *s = php_scratch_get(w->context);
	if (!s)
		return 0;
	struct php_walk *p = &w->php;
	__u64 name = s->function.name,
	      header = name ? PHP_FUNCTION : php_get_top_level_kind(&p->call);
	__u64 key = hash_word(FRAME_PHP, name ? php_hash_string(w, name) : 0), class_name = 0;
	if (name && s->function.class_entry) {
		if (s->function.class_entry != p->class_entry) {
			p->class_entry = s->function.class_entry;
			p->class_name = user_read_word(p->class_entry + PHP_CLASS_NAME_OFFSET);
			p->class_key = php_hash_string(w, p->class_name);
		}
		class_name = p->class_name ?: 1;
		key = hash_word(key, p->class_key);
	}
	if (p->cache_entry.oplines) {
		__u64 file = PHP_MEMBER(s, __u64, l->offsets.op_array_filename);
		if (file != p->file_name)
			p->file_key = php_hash_string(w, file);
		p->file_name = file;
		header |= (__u64)PHP_MEMBER(s, __u32, l->offsets.op_array_filename + 8) << 8;
		key = hash_word(key, p->file_key + p->in_jit);
	}
	key = hash_word(key, header);
	return code_record_lookup(key) ?: php_send_code_record(w, key, header, name, class_name);
}

// ---- Functions

enum php_function_status {
	PHP_UNREADABLE,
	PHP_HIDDEN, // a __call() trampoline, or a fiber's root frame
	PHP_VISIBLE,
};

// Loads the function of w->php.call into the scratch space, and initializes w->php.cache_entry.
BPF_GLOBAL_FUNC enum php_function_status php_load_function(struct walk *w,
							   const struct php_layout *l)
{
	struct php_scratch *s = w ? php_scratch_get(w->context) : NULL;
	if (!s || !l)
		return PHP_UNREADABLE;
	struct php_walk *p = &w->php;
	// A zend_internal_function is smaller, and may be at the end of a mapping.
	void *function = (void *)p->call.function;
	if (user_read(&s->function, PHP_FUNCTION_BYTES, function) &&
	    (user_read(&s->function, sizeof(s->function), function) ||
	     s->function.type != PHP_TYPE_INTERNAL))
		return PHP_UNREADABLE;

	// Before 8.1, Closure::call() executes a copy on the C stack without ZEND_CALL_CLOSURE.
	bool is_trampoline = s->function.flags & PHP_FUNCTION_TRAMPOLINE;
	p->is_cacheable &= s->function.name && !is_trampoline &&
			   p->call.function - p->stack_pointer > PHP_STACK_BYTES;
	p->cache_entry = (struct php_cache_entry){};
	if (s->function.type == PHP_TYPE_INTERNAL)
		return s->function.name ? PHP_VISIBLE : PHP_HIDDEN;
	if (s->function.type != PHP_TYPE_USER && s->function.type != PHP_TYPE_EVAL)
		return PHP_UNREADABLE;
	if (is_trampoline)
		return PHP_HIDDEN;
	p->cache_entry.oplines = PHP_MEMBER(s, __u64, l->offsets.op_array_opcodes);
	p->cache_entry.opline_count = PHP_MEMBER(s, __u32, l->offsets.op_array_last);
	p->cache_entry.opline_index = ~0u;
	return PHP_VISIBLE;
}

// ---- Lines

// Returns the index of the opline at address `opline`, or ~0 if it is outside the function.
static __always_inline __u32 php_get_opline_index(const struct php_cache_entry *entry, __u64 opline)
{
	__u64 offset = opline - entry->oplines, index = offset / sizeof(struct php_opline);
	return offset % sizeof(struct php_opline) || index >= entry->opline_count ? ~0u : index;
}

// Updates the cache entry to the call frame's opline, and returns whether it changed. Until a
// function makes its first call, its frame has a stale opline of another function, and thus no
// line.
static __always_inline bool php_update_opline(struct php_walk *p)
{
	__u32 index = php_get_opline_index(&p->cache_entry, p->live_opline);
	if (index == ~0u) {
		// During exception handling, EG(opline_before_exception) precedes the opline.
		__u64 opline = p->call.opline;
		index = php_get_opline_index(&p->cache_entry,
					     opline - p->globals < PHP_GLOBALS_BYTES
						     ? user_read_word(opline - 8)
						     : opline);
	}
	if (index == p->cache_entry.opline_index)
		return false;
	__u64 opline = p->cache_entry.oplines + index * sizeof(struct php_opline);
	__u64 word = index == ~0u ? 0 : user_read_word(opline + offsetof(struct php_opline, line));
	p->cache_entry.opline_index = index;
	p->cache_entry.line = word;
	p->cache_entry.opcode = (__u8)(word >> 32);
	return true;
}

// Resolves w->php.call into w->php.cache_entry. Returns false on failure. A named function that is
// not a closure lives until the end of the request, so it is read once and cached.
static __always_inline bool php_resolve_call(struct walk *w, const struct php_layout *l)
{
	struct php_walk *p = &w->php;
	__u64 key = hash_word(p->request_key, p->call.function + p->in_jit);
	struct php_cache_entry *slot = php_frame_cache_at(key);
	if (!slot)
		return false;
	p->is_cacheable = p->request_key && !(p->call.flags & PHP_CALL_CLOSURE);
	if (p->is_cacheable)
		cache_copy(&p->cache_entry, slot, sizeof(*slot));

	bool is_modified = !p->is_cacheable || p->cache_entry.key != key ||
			   !code_is_cached(p->cache_entry.serial);
	if (is_modified) {
		enum php_function_status status = php_load_function(w, l);
		if (status != PHP_VISIBLE)
			return status == PHP_HIDDEN;
		p->cache_entry.key = key;
		p->cache_entry.serial = php_get_function_serial(w, l);
	}
	is_modified |= p->cache_entry.oplines && php_update_opline(p);
	if (is_modified && p->is_cacheable && p->cache_entry.serial && !has_pending_page_copies())
		cache_copy(slot, &p->cache_entry, sizeof(*slot));
	return p->cache_entry.serial;
}
