// Reads CRuby's strings, symbols and class names. Offsets that are the same in all supported
// releases are hard-coded here.
#pragma once

#include "bpf/runtimes/common/code_records.h"
#include "format/runtimes/ruby.h"

#define RUBY_IVARS_MAX 512 // instance variables of a class, before 3.3

// Bits of RBasic.flags.
#define RUBY_TYPE_MASK 0x1f
#define RUBY_TYPE_CLASS 0x02
#define RUBY_TYPE_MODULE 0x03
#define RUBY_TYPE_STRING 0x05
#define RUBY_TYPE_ARRAY 0x07
#define RUBY_STRING_NOEMBED 0x2000
#define RUBY_STRING_IS_STATIC 0x40000000 // STR_NOFREE
#define RUBY_ARRAY_IS_EMBEDDED 0x2000

// Internal VM objects have the type T_IMEMO, with an imemo_type in higher bits.
#define RUBY_IMEMO_MASK 0xf01f
#define RUBY_IMEMO_CREF 0x101a
#define RUBY_IMEMO_SVAR 0x201a
#define RUBY_IMEMO_MENT 0x601a
#define RUBY_IMEMO_ISEQ 0x701a

// An operator's ID is its serial number. Other IDs have four flag bits below the serial number.
#define RUBY_OPERATOR_IDS 0x100
#define RUBY_ID_SCOPE_MASK 0xe
#define RUBY_IDS_IN_CHUNK 512

// For 3.2, which stores a class's name in an instance variable.
#define RUBY_VM_SHAPES_OFFSET 376
#define RUBY_SHAPE_IVAR 1

struct ruby_string {
	__u64 data, size; // `data` is 0 if the string is unreadable
	bool is_static;
};

// Reads `words` words at `address` into scratch space that the next call overwrites. They are zeros
// if the read fails.
static __always_inline const __u64 *ruby_read_words(struct walk *w, __u64 address, __u32 words)
{
	user_read(w->vma.words, 8 * words, (void *)address);
	return w->vma.words;
}

static __always_inline struct ruby_string ruby_read_string(struct walk *w, __u64 address)
{
	const struct {
		__u64 flags, class, size, data;
	} *s = (void *)ruby_read_words(w, address, 4);
	if ((s->flags & RUBY_TYPE_MASK) != RUBY_TYPE_STRING)
		return (struct ruby_string){};
	if (s->flags & RUBY_STRING_NOEMBED)
		return (struct ruby_string){ s->data, s->size, s->flags & RUBY_STRING_IS_STATIC };
	if (w->ruby.layout.version == 31)
		return (struct ruby_string){ address + 16, s->flags >> 14 & 31 };
	return (struct ruby_string){ address + 24, s->size };
}

// Mixes the size and the last CODE_KEY_BYTES_MAX bytes of the string at `address` into `key`.
static __always_inline __u64 ruby_hash_string(struct walk *w, __u64 key, __u64 address)
{
	struct ruby_string s = ruby_read_string(w, address);
	__u64 skipped = s.size > CODE_KEY_BYTES_MAX ? s.size - CODE_KEY_BYTES_MAX : 0;
	return hash_user_memory(w, hash_word(key, s.size), s.data + skipped, s.size - skipped);
}

// Appends the string at `address` to the code record, or an empty string if `address` is 0. Returns
// false if it is unreadable. A static string's data is file-backed, and is unreadable in a forked
// process until that faults the page in; only its size is appended then.
BPF_GLOBAL_FUNC int ruby_put_string(struct walk *w, __u64 address)
{
	struct code_record *n = w ? code_record_get(w) : NULL;
	if (!n || !address)
		return code_put(w, 0, 2);
	struct ruby_string s = ruby_read_string(w, address);
	__u64 size = s.size <= RUBY_STRING_BYTES_MAX ? s.size : RUBY_STRING_BYTES_MAX + 1;
	__u64 saved_size = n->size;
	if (s.data && code_put(w, size, 2) && (!size || code_copy(w, s.data, size)))
		return true;
	n->size = saved_size;
	return s.is_static && code_put(w, size | RUBY_STRING_UNREAD, 2);
}

// Returns element `index` of `array`, or `array` itself if it is not an Array.
BPF_GLOBAL_FUNC __u64 ruby_get_array_element(struct walk *w, __u64 array, __u64 index)
{
	if (!w)
		return 0;
	const __u64 *words = ruby_read_words(w, array, 5);
	if ((words[0] & RUBY_TYPE_MASK) != RUBY_TYPE_ARRAY)
		return array;
	bool embedded = words[0] & RUBY_ARRAY_IS_EMBEDDED;
	if (embedded && !index)
		return words[2];
	return *ruby_read_words(w, (embedded ? array + 16 : words[4]) + 8 * index, 1);
}

// Returns the name of `id` as a String. Each chunk of the ID table holds (String, Symbol) pairs.
static __always_inline __u64 ruby_get_id_name(struct walk *w, __u64 id)
{
	__u64 serial = id < RUBY_OPERATOR_IDS ? id : id >> 4;
	__u64 ids = *ruby_read_words(w, w->ruby.base + w->ruby.layout.ids, 1);
	__u64 chunk = ruby_get_array_element(w, ids, serial / RUBY_IDS_IN_CHUNK);
	return ruby_get_array_element(w, chunk, serial % RUBY_IDS_IN_CHUNK * 2);
}

// ---- Classes

#define RUBY_NAME_CLASSPATH 0x707373616c635f5f // "__classp"
#define RUBY_NAME_ATTACHED 0x6863617474615f5f  // "__attach"

// State of a search for a VM-internal instance variable of a class.
struct ruby_ivar_search {
	__u64 name;  // first eight bytes, which are unique among those variables
	__u64 table; // 3.1: the class's st_table entries; 3.2: the shape list
	__u64 next;  // index in `table`
	__u64 values;
	__u64 id, value_address; // of the last variable read
	__u64 value;
};

struct ruby_ivar_search_context {
	struct walk *walk;
	struct ruby_ivar_search *search;
};

// 3.1 uses an st_table, in which a deleted entry has the hash ~0.
static __always_inline void ruby_read_st_entry(struct walk *w, struct ruby_ivar_search *s)
{
	__u64 address = s->table + 24 * s->next++;
	const __u64 *entry = ruby_read_words(w, address, 2);
	s->id = entry[0] == ~0ULL ? 0 : entry[1];
	s->value_address = address + 16;
}

// In 3.2, each shape adds one instance variable to its parent shape. The root shape has ID 0.
static __always_inline void ruby_read_shape(struct walk *w, struct ruby_ivar_search *s)
{
	const struct {
		__u64 edges, id;
		__u32 count, capacity;
		__u8 type;
		__u32 parent;
	} *shape = (void *)ruby_read_words(w, s->table + 32 * s->next, 4);
	s->id = shape->type == RUBY_SHAPE_IVAR ? shape->id : 0;
	s->value_address = s->values + 8 * (shape->count - 1ULL);
	s->next = shape->count ? shape->parent : 0;
}

// Skips IDs with scope bits: user-defined instance variables start with `@`, and so have them.
static long ruby_ivar_search_callback(__u32 index, struct ruby_ivar_search_context *c)
{
	struct walk *w = c->walk;
	struct ruby_ivar_search *s = c->search;
	if (w->ruby.layout.version == 31)
		ruby_read_st_entry(w, s);
	else
		ruby_read_shape(w, s);
	if (!s->id || s->id & RUBY_ID_SCOPE_MASK ||
	    *ruby_read_words(w, ruby_read_string(w, ruby_get_id_name(w, s->id)).data, 1) != s->name)
		return !s->next;
	s->value = *ruby_read_words(w, s->value_address, 1);
	return 1;
}

static __always_inline __u64 ruby_get_class_ivar(struct walk *w, struct ruby_ivar_search *s,
						 __u64 class, __u64 name)
{
	*s = (struct ruby_ivar_search){ name };
	__u64 count = RUBY_IVARS_MAX;
	const __u64 *words = ruby_read_words(w, class, 5);
	if (w->ruby.layout.version == 31) {
		const __u64 *table =
			ruby_read_words(w, ruby_read_words(w, words[3], 2)[1], 7); // ptr->iv_tbl
		count = table[5] < count ? table[5] : count;
		s->table = table[6];
	} else {
		s->next = words[0] >> 32;
		s->values = words[4];
		__u64 vm = *ruby_read_words(w, w->ruby.base + w->ruby.layout.vm, 1);
		s->table = *ruby_read_words(w, vm + RUBY_VM_SHAPES_OFFSET, 1);
	}
	bpf_loop(count, ruby_ivar_search_callback, &(struct ruby_ivar_search_context){ w, s }, 0);
	return s->value;
}

// Returns the attached object of the singleton class `class`.
static __always_inline __u64 ruby_get_attached_object(struct walk *w, struct ruby_ivar_search *s,
						      __u64 class)
{
	__u64 offset = w->ruby.layout.class_attached;
	return offset ? user_read_word(class + offset)
		      : ruby_get_class_ivar(w, s, class, RUBY_NAME_ATTACHED);
}

// Returns the name of `class`, or 0 unless it is a class or module with a permanent name. A
// temporary name contains an address.
static __always_inline __u64 ruby_get_class_name(struct walk *w, struct ruby_ivar_search *s,
						 __u64 class)
{
	const struct ruby_layout *l = &w->ruby.layout;
	__u64 type = user_read_word(class) & RUBY_TYPE_MASK;
	if (type != RUBY_TYPE_CLASS && type != RUBY_TYPE_MODULE)
		return 0;
	if (!l->class_path)
		return ruby_get_class_ivar(w, s, class, RUBY_NAME_CLASSPATH);
	return user_read_word(class + l->class_path_is_permanent) & 1
		       ? user_read_word(class + l->class_path)
		       : 0;
}
