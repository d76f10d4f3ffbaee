// Reads a sub's name and package as caller() reports them, and builds the code record that
// docs/spool-format.md specifies.
#pragma once

#include "bpf/runtimes/common/code_records.h"
#include "format/runtimes/perl.h"

#define PERL_NAME_BYTES_MAX 2048
#define PERL_FILE_GLOB_PREFIX 2 // the name of a file's GV is "_<" and the path

// Bits of sv_flags.
#define PERL_TYPE_MASK 0xff
#define PERL_TYPE_GV 9
#define PERL_TYPE_HV 12
#define PERL_TYPE_CV 13
#define PERL_TYPE_FORMAT 14
#define PERL_HV_HAS_AUX 0x2000000

// Bits of xcv_flags.
#define PERL_CVF_ANON 0x80
#define PERL_CVF_CVGV_RC 0x400
#define PERL_CVF_NAMED 0x8000
#define PERL_CVF_LEXICAL 0x10000

#define PERL_GV_NAME_OFFSET 32 // in XPVGV
#define PERL_GP_EGV_OFFSET 56  // gp_egv
#define PERL_HV_MAX_OFFSET 24
#define PERL_HV_BODY_BYTES 32

struct perl_sv {
	__u64 body;
	__u32 refcount, flags;
	__u64 contents;
};

// XPVCV.
struct perl_cv_body {
	__u64 unused_1[4];
	__u64 package, start, root;
	__u64 glob; // the GV, or a HEK with PERL_CVF_NAMED
	__u32 unused_2[7], flags;
};

// struct xpvhv_aux.
struct perl_hv_aux {
	__u64 name; // a HEK, or an array of them if `name_count` is nonzero
	__u32 unused[5], name_count;
};

// HEK. The characters follow, then a NUL and a flags byte.
struct perl_hek {
	__u32 hash, size;
};

// perl_load() and perl_load_sv() copy to scratch space that the next call overwrites.
#define perl_load(w, type, address)                                    \
	({                                                             \
		user_read((w)->vma.words, sizeof(type), (address));    \
		(const type *)(w)->vma.words; /* zeros if it failed */ \
	})

static __always_inline const struct perl_sv *perl_load_sv(struct walk *w, __u64 address, __u8 type)
{
	const struct perl_sv *value = perl_load(w, struct perl_sv, address);
	return (value->flags & PERL_TYPE_MASK) == type ? value : NULL;
}

// Returns the HEK of the name of the stash `package`, or 0 if the package was deleted. If the stash
// is unreadable, returns an unreadable address.
static __always_inline __u64 perl_get_package_name(struct walk *w, const struct perl_layout *l,
						   __u64 package)
{
	const struct perl_sv *hash = perl_load_sv(w, package, PERL_TYPE_HV);
	if (!hash)
		return package != 0;
	if (!(hash->flags & PERL_HV_HAS_AUX))
		return 0;
	__u64 aux_address = hash->body + PERL_HV_BODY_BYTES;
	if (l->aux_follows_buckets)
		aux_address =
			hash->contents + 8 * (user_read_word(hash->body + PERL_HV_MAX_OFFSET) + 1);
	const struct perl_hv_aux *aux = perl_load(w, struct perl_hv_aux, aux_address);
	return aux->name_count ? user_read_word(aux->name) : aux->name;
}

// Returns the glob that was assigned to `glob`, as by `local *__ANON__ = "name"`, or else `glob`.
static __always_inline __u64 perl_get_effective_glob(struct walk *w, __u64 glob)
{
	const struct perl_sv *value = perl_load_sv(w, glob, PERL_TYPE_GV);
	return value ? user_read_word(value->contents + PERL_GP_EGV_OFFSET) ?: glob : 0;
}

// Sets w->perl.name and w->perl.package from w->perl.glob.
static __always_inline void perl_read_names_from_glob(struct walk *w, const struct perl_layout *l)
{
	struct perl_walk *p = &w->perl;
	const struct perl_sv *glob = perl_load_sv(w, p->glob, PERL_TYPE_GV);
	if (!glob)
		return;
	p->name = user_read_word(glob->body + PERL_GV_NAME_OFFSET);
	p->package = perl_get_package_name(w, l, user_read_word(glob->body + l->glob_package));
}

// Returns the hash and length of the HEK `name`, which identify its contents.
static __always_inline __u64 perl_get_name_hash(__u64 name)
{
	return name ? user_read_word(name) : 0;
}

static __always_inline bool perl_put_name(struct walk *w, __u64 name)
{
	if (!name)
		return code_put(w, 0, 4);
	__u64 size = perl_load(w, struct perl_hek, name)->size;
	return size <= PERL_NAME_BYTES_MAX && code_put(w, size, 2) &&
	       code_copy(w, name + sizeof(struct perl_hek), size + 2);
}

// Returns the address of the current COP's file name, or 0.
static __always_inline __u64 perl_get_file_name(struct walk *w, const struct perl_layout *l)
{
	__u64 file = w->perl.cop.file;
	if (!l->file_is_glob)
		return file;
	const struct perl_sv *glob = perl_load_sv(w, file, PERL_TYPE_GV);
	__u64 name = glob ? user_read_word(glob->body + PERL_GV_NAME_OFFSET) : 0;
	return name ? name + sizeof(struct perl_hek) + PERL_FILE_GLOB_PREFIX : 0;
}

// Builds the code record of the next frame. Returns false if any part is unreadable.
static __always_inline bool perl_fill_code_record(struct walk *w, const struct perl_layout *l)
{
	struct perl_walk *p = &w->perl;
	if (p->sub && !p->name)
		perl_read_names_from_glob(w, l);
	code_begin(w, FRAME_PERL);
	code_put(w, p->kind, 1);
	if (p->sub && !(p->name && perl_put_name(w, p->name) && perl_put_name(w, p->package))) {
		code_begin(w, FRAME_PERL);
		return false;
	}
	return !p->cop.file || code_copy_string(w, perl_get_file_name(w, l));
}
