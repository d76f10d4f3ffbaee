#include "recorder/sampler/bpf_object.h"

#include <elf.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "bpf/abi/runtime_list.h"
#include "bpf/sampler_direct.skel.h"
#include "bpf/sampler_scans.skel.h"
#include "bpf/sampler_scans_direct.skel.h"
#include "recorder/sampler/loop_rewriter.h"
#include "recorder/system/kernel_features.h"

#define HAS_SAME_OFFSET(build, section, variable)             \
	(offsetof(struct build##_bpf__##section, variable) == \
	 offsetof(struct sampler_bpf__##section, variable))
#define HAS_SAME_LAYOUT(build) \
	(HAS_SAME_OFFSET(build, bss, shared) && HAS_SAME_OFFSET(build, rodata, settings))
_Static_assert(HAS_SAME_LAYOUT(sampler_direct) && HAS_SAME_LAYOUT(sampler_scans) &&
		       HAS_SAME_LAYOUT(sampler_scans_direct),
	       "all builds must match the one skeleton");

#define PREFIX(id, name, on_demand, ...) RUNTIME_IF(on_demand, [id] = #name "_", )
static const char *const PREFIXES[] = { EACH_RUNTIME(PREFIX) };

static bool is_excluded(const char *name, uint32_t runtimes)
{
	for (size_t i = 0; i < ARRAY_SIZE(PREFIXES); i++)
		if (PREFIXES[i] && skip_prefix(name, PREFIXES[i]))
			return !(runtimes & RUNTIME_BIT(i));
	return false;
}

// libbpf loads every function that a program references, and the verifier spends time even on those
// that only dead code calls. Calls to excluded runtimes are therefore relocated to a stub.
static void redirect_calls(char *object, const Elf64_Shdr *sections, const Elf64_Shdr *relocations,
			   uint32_t runtimes)
{
	const Elf64_Shdr *table = &sections[relocations->sh_link];
	const Elf64_Sym *symbols = (void *)(object + table->sh_offset);
	const char *names = object + sections[table->sh_link].sh_offset;
	size_t stub = 0;
	while (!streq(names + symbols[stub].st_name, "unloaded_runtime_stub"))
		stub++;

	Elf64_Rel *entries = (void *)(object + relocations->sh_offset);
	for (Elf64_Rel *r = entries; r < entries + relocations->sh_size / sizeof(*r); r++)
		if (ELF64_R_TYPE(r->r_info) == R_BPF_64_32 &&
		    is_excluded(names + symbols[ELF64_R_SYM(r->r_info)].st_name, runtimes))
			r->r_info = ELF64_R_INFO(stub, R_BPF_64_32);
}

static const void *(*const BUILDS[])(size_t *) = {
	sampler_bpf__elf_bytes,
	sampler_direct_bpf__elf_bytes,
	sampler_scans_bpf__elf_bytes,
	sampler_scans_direct_bpf__elf_bytes,
};

// Releases the resident pages of all embedded builds: fault-around on one build, or on adjacent
// constants, can also map the others.
static void unmap_builds(void)
{
	for (size_t i = 0, size; i < ARRAY_SIZE(BUILDS); i++) {
		uintptr_t start = (uintptr_t)BUILDS[i](&size), page = getpagesize();
		madvise((void *)roundup(start, page), size - 2 * page, MADV_DONTNEED);
	}
}

static int copy_object(uint32_t runtimes, bool scans, struct buffer *out)
{
	size_t size;
	const void *embedded = BUILDS[2 * scans + kernel_has_feature(KERNEL_RDONLY_CAST)](&size);
	buffer_append(out, embedded, size);
	if (out->failed)
		return -ENOMEM;
	unmap_builds();

	char *object = (char *)out->data;
	const Elf64_Ehdr *header = (void *)object;
	const Elf64_Shdr *sections = (void *)(object + header->e_shoff);
	for (size_t i = 0; i < header->e_shnum; i++)
		if (sections[i].sh_type == SHT_REL)
			redirect_calls(object, sections, &sections[i], runtimes);
	return kernel_has_feature(KERNEL_LOOP) ? 0 : rewrite_loops(out);
}

struct sampler_bpf *sampler_object_open(uint32_t runtimes, bool scans)
{
	_cleanup_(sampler_bpf__destroyp) struct sampler_bpf *bpf = calloc(1, sizeof(*bpf));
	_cleanup_(buffer_deinit) struct buffer object = {};
	if (!bpf || sampler_bpf__create_skeleton(bpf) < 0 ||
	    copy_object(runtimes, scans, &object) < 0)
		return NULL;
	bpf->skeleton->data = object.data;
	bpf->skeleton->data_sz = object.size;
	// libbpf 1.1 searches every module's BTF for a type that the kernel lacks, which requires
	// CAP_SYS_ADMIN. An explicit path prevents that, at the cost of parsing the BTF twice.
	LIBBPF_OPTS(bpf_object_open_opts, options);
	if (!kernel_has_feature(KERNEL_FILE_LOCK_CORE))
		options.btf_custom_path = KERNEL_BTF_PATH;
	if (bpf_object__open_skeleton(bpf->skeleton, &options) < 0)
		return NULL;
	bpf_map__set_autocreate(bpf->maps.loop_indexes, !kernel_has_feature(KERNEL_LOOP));
	return take_ptr(&bpf);
}

void sampler_object_select_runtimes(struct sampler_bpf *bpf, uint32_t runtimes)
{
	bpf->rodata->settings.runtimes = runtimes;
	struct bpf_map *map;
	bpf_object__for_each_map(map, bpf->obj)
		if (is_excluded(bpf_map__name(map), runtimes))
			bpf_map__set_autocreate(map, false);
}
