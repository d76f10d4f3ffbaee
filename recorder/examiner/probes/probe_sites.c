#include "recorder/examiner/probes/probe_sites.h"

#include "common/binary/go/values.h"
#include "recorder/examiner/probes/usdt.h"
#include "recorder/examiner/runtimes/go/cpu.h"

#define GO_PROLOGUE_BYTES_MAX 256

static bool vaddr_to_file_offset(const struct elf *elf, uint64_t elf_vaddr, uint64_t *ret)
{
	const struct elf_segment *load = elf_find_load_segment(elf, elf_vaddr);
	if (load)
		*ret = elf_vaddr - load->elf_vaddr + load->file_off;
	return load;
}

bool probe_site_locate(const struct elf *elf, uint64_t elf_vaddr, uint64_t semaphore_vaddr,
		       struct probe_site *ret)
{
	*ret = (struct probe_site){};
	return vaddr_to_file_offset(elf, elf_vaddr, &ret->file_off) &&
	       (!semaphore_vaddr ||
		vaddr_to_file_offset(elf, semaphore_vaddr, &ret->semaphore_off));
}

// Ignores duplicates, so that the hits of aliased symbols are not counted twice.
static int add_site(const struct elf *elf, uint64_t elf_vaddr, uint64_t semaphore_vaddr,
		    struct probe_sites *out)
{
	struct probe_site site;
	if (!probe_site_locate(elf, elf_vaddr, semaphore_vaddr, &site))
		return 0;
	for (size_t i = 0; i < out->count; i++)
		if (out->sites[i].file_off == site.file_off)
			return 0;
	if (out->count == PROBE_SITES_MAX)
		return -E2BIG;
	out->sites[out->count++] = site;
	return 0;
}

// A Go function is re-entered after stack growth, so the site is the instruction that allocates its
// frame, which follows the stack check. On x86-64 that is a push from Go 1.21 on, which the kernel
// emulates instead of single-stepping it.
bool probe_site_find_in_go_function(struct go_table *table, const char *name, uint64_t *ret_vaddr)
{
	struct go_function function;
	if (!go_table_find_function_by_name(table, name, &function))
		return false;

	_cleanup_(go_values_deinit) struct go_values sp_deltas = {};
	go_values_start(&sp_deltas, table, &function, function.sp_values);
	uint8_t bytes[GO_PROLOGUE_BYTES_MAX];
	struct cursor code = go_read_code(table, &function, bytes, sizeof(bytes));
	*ret_vaddr = function.elf_vaddr; // if it has no frame
	for (size_t size = code.left; code.left;) {
		size_t offset = size - code.left;
		go_cpu_take_instruction(&code);
		if (!code.failed && go_values_get(&sp_deltas, size - code.left) > 0) {
			*ret_vaddr += offset;
			break;
		}
	}
	return true;
}

static int add_go_function(const struct elf *elf, const char *name, struct probe_sites *out)
{
	_cleanup_(go_table_freep) struct go_table *table = NULL;
	uint64_t elf_vaddr;
	if (go_table_new(elf, &table) < 0 ||
	    !probe_site_find_in_go_function(table, name, &elf_vaddr))
		return 0;
	return add_site(elf, elf_vaddr, 0, out);
}

static int add_functions(const struct elf *elf, uint32_t table_type, const char *name,
			 struct probe_sites *out)
{
	const struct elf_section *table = elf_find_section_by_type(elf, table_type);
	const struct elf_section *strings = table ? elf_get_linked_section(elf, table) : NULL;
	_cleanup_(buffer_deinit) struct buffer symbols = {}, names = {};
	if (!strings)
		return 0;

	int r = elf_read_section(elf, table, &symbols) ?: elf_read_section(elf, strings, &names);
	for (struct cursor c = buffer_cursor(&symbols); c.left && r == 0;) {
		struct elf_symbol symbol = elf_parse_symbol(elf, &c);
		struct cursor symbol_name = cursor_at(buffer_cursor(&names), symbol.name);
		const char *suffix = skip_prefix(cursor_string(&symbol_name), name);
		if (!symbol.section || !suffix ||
		    (*suffix && *suffix != '@')) // "@VERSION" may follow
			continue;
		if (symbol.type == STT_GNU_IFUNC)
			r = -ENOTSUP;
		else if (symbol.type == STT_FUNC)
			r = add_site(elf, symbol.elf_vaddr, 0, out);
	}
	return r;
}

struct usdt_search {
	const char *name; // PROVIDER:NAME
	struct probe_sites *sites;
};

static int add_usdt_site(const struct elf *elf, const struct usdt_probe *probe, void *context)
{
	const struct usdt_search *search = context;
	const char *suffix = skip_prefix(search->name, probe->provider);
	if (!suffix || *suffix != ':' || !streq(suffix + 1, probe->name))
		return 0;
	return add_site(elf, probe->elf_vaddr, probe->semaphore_vaddr, search->sites);
}

int probe_sites_find(const struct elf *elf, const char *name, struct probe_sites *ret)
{
	int r = add_go_function(elf, name, ret);
	if (r == 0 && !ret->count)
		r = add_functions(elf, SHT_SYMTAB, name, ret) ?: add_functions(elf, SHT_DYNSYM, name, ret) ?: usdt_visit_probes(elf, add_usdt_site, &(struct usdt_search){ name, ret });
	return r ?: ret->count ? 0 : -ENOENT;
}
