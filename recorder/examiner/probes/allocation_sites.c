#include "recorder/examiner/probes/allocation_sites.h"

#include "recorder/examiner/probes/cpu.h"
#include "recorder/examiner/probes/probe_sites.h"
#include "recorder/examiner/probes/usdt.h"
#include "recorder/examiner/runtimes/go/layout.h"
#include "recorder/examiner/runtimes/go/variables.h"
#include "recorder/examiner/symbols/runtime_symbols.h"

#define GO_DEFAULT_RATE (512 * KIB)

static int add_site(const struct elf *elf, uint64_t elf_vaddr, uint64_t semaphore_vaddr,
		    struct allocation_site site, struct allocation_sites *out)
{
	if (out->count == ALLOCATION_SITES_MAX ||
	    !probe_site_locate(elf, elf_vaddr, semaphore_vaddr, &out->locations[out->count]))
		return -ENOTSUP;
	out->table.sites[out->count++] = site;
	return 0;
}

// ---- Go

// nextSample() reads MemProfileRate, and is inlined into profilealloc() unless optimization is
// disabled. The variable is recognized by its initial value. Go 1.17 to 1.19 initialize it at run
// time, and there it is the last one that is loaded. Sets *ret to 0 if it is not found.
static int find_go_rate(struct go_table *t, unsigned release, uint64_t *ret)
{
	_cleanup_vec_ struct references references = {};
	int r = go_collect_variable_references(t, "runtime.profilealloc", &references)
			?: go_collect_variable_references(t, "runtime.nextSample", &references);
	*ret = 0;
	vec_foreach(reference, &references) {
		uint64_t value = 0;
		elf_read_vaddr(t->elf, reference->value, sizeof(value), &value);
		if (release >= 17 && release <= 19 ? reference->size == sizeof(value)
						   : le64toh(value) == GO_DEFAULT_RATE)
			*ret = reference->value;
	}
	return r;
}

// mbuckets is the last variable that mProf_FlushLocked() uses. `base_vaddr` is the ELF address of
// mapping_get_base().
static int describe_go_heap(struct go_table *t, unsigned release, uint64_t base_vaddr,
			    uint64_t rate_vaddr, struct go_heap_layout *ret)
{
	_cleanup_vec_ struct references references = {};
	struct go_function goexit;
	int r = go_collect_variable_references(t, "runtime.mProf_FlushLocked", &references);
	if (r < 0 || !references.count ||
	    !go_table_find_function_by_name(t, "runtime.goexit", &goexit))
		return r ?: -ENOTSUP;
	*ret = (struct go_heap_layout){
		.buckets_off = references.items[references.count - 1].value - base_vaddr,
		.rate_off = rate_vaddr - base_vaddr,
		.goexit_off = goexit.elf_vaddr - base_vaddr,
		.goexit_size = goexit.size,
		.cycle_words = release < 27 ? 4 : 2,
	};
	return 0;
}

// The runtime calls profilealloc(m, object, size) for each object that it samples.
static int add_go_site(const struct elf *elf, struct allocation_sites *out)
{
	_cleanup_(go_table_freep) struct go_table *table = NULL;
	uint64_t site_vaddr, rate_vaddr = 0;
	int r = go_table_new(elf, &table);
	unsigned release = r < 0 ? 0 : go_detect_release(elf);
	r = r ?: find_go_rate(table, release, &rate_vaddr);
	if (r < 0)
		return r == -ENOENT ? 0 : r;
	if (!rate_vaddr && elf->type == ET_DYN && !elf_find_segment_by_type(elf, PT_INTERP))
		return 0; // a plugin uses the runtime of its host

	if (!rate_vaddr || release < GO_RELEASE_OLDEST || release > GO_RELEASE_NEWEST ||
	    !probe_site_find_in_go_function(table, "runtime.profilealloc", &site_vaddr))
		return -ENOTSUP;
	struct allocation_site site = {
		ALLOCATION_SITE_GO,
		.size = cpu_locate_go_argument(2, release),
		.weight = make_memory_argument(PT_REGS_PC, rate_vaddr - site_vaddr),
	};
	r = add_site(elf, site_vaddr, 0, site, out);
	return r
		       ?: describe_go_heap(table, release,
					   site_vaddr - out->locations[out->count - 1].file_off,
					   rate_vaddr, &out->go_heap);
}

// ---- HotSpot

// The VM calls these whether or not its flight recorder runs. The first argument is the Klass, and
// the third the size in bytes of the TLAB or of the object. After a TLAB's size comes the object's.
// The types changed after JDK 11.
static const char *const HOTSPOT_FUNCTIONS[] = {
	"_ZN11AllocTracer27send_allocation_in_new_tlabEP5KlassP8HeapWordmmP6Thread",
	"_ZN11AllocTracer28send_allocation_outside_tlabEP5KlassP8HeapWordmP6Thread",
	"_ZN11AllocTracer27send_allocation_in_new_tlabEP5KlassPP12HeapWordImplmmP10JavaThread",
	"_ZN11AllocTracer28send_allocation_outside_tlabEP5KlassPP12HeapWordImplmP10JavaThread",
};

static int add_hotspot_sites(const struct elf *elf, struct allocation_sites *out)
{
	_cleanup_(runtime_symbols_deinit) struct runtime_symbols exports = {};
	struct elf_symbol table, functions[ARRAY_SIZE(HOTSPOT_FUNCTIONS)] = {};
	int r = runtime_symbols_read(elf, SHT_DYNSYM, &exports);
	runtime_symbols_find(&exports, (const char *[]){ "gHotSpotVMStructs" }, 1, &table);
	if (r < 0 || !table.elf_vaddr)
		return r;

	r = runtime_local_symbols_find(elf, HOTSPOT_FUNCTIONS, ARRAY_SIZE(functions), functions);
	size_t expected_count = out->count + 2;
	for (size_t i = 0; i < ARRAY_SIZE(functions) && r == 0; i++) {
		bool is_new_tlab = strstr(HOTSPOT_FUNCTIONS[i], "in_new_tlab");
		struct allocation_site site = {
			ALLOCATION_SITE_HOTSPOT,
			.size = cpu_locate_c_argument(is_new_tlab ? 3 : 2),
			.weight = cpu_locate_c_argument(2),
			.subject = cpu_locate_c_argument(0),
		};
		if (functions[i].elf_vaddr)
			r = add_site(elf, functions[i].elf_vaddr, 0, site, out);
	}
	return r ?: out->count == expected_count ? 0 : -ENOTSUP;
}

// ---- USDT

// The probes are alloc(address, size, weighted_bytes) and free(address).
static int add_usdt_site(const struct elf *elf, const struct usdt_probe *probe, void *sites)
{
	bool is_free = streq(probe->name, "free");
	if (!streq(probe->provider, "otel_memory") || (!is_free && !streq(probe->name, "alloc")))
		return 0;
	struct allocation_site site = { is_free ? ALLOCATION_SITE_USDT_FREE
						: ALLOCATION_SITE_USDT };
	if (!usdt_parse_argument(probe->arguments, 0, &site.subject) ||
	    (!is_free && (!usdt_parse_argument(probe->arguments, 1, &site.size) ||
			  !usdt_parse_argument(probe->arguments, 2, &site.weight))))
		return -ENOTSUP;
	// The linker leaves the notes of discarded functions, with the address 0.
	const struct elf_segment *load = elf_find_load_segment(elf, probe->elf_vaddr);
	return probe->elf_vaddr && load && load->flags & PF_X
		       ? add_site(elf, probe->elf_vaddr, probe->semaphore_vaddr, site, sites)
		       : 0;
}

int allocation_sites_find(const struct elf *elf, struct allocation_sites *ret)
{
	return add_go_site(elf, ret) ?: add_hotspot_sites(elf, ret) ?: usdt_visit_probes(elf, add_usdt_site, ret);
}
