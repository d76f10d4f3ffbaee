#include "recorder/examiner/runtimes/common/tls.h"

#include "recorder/examiner/runtimes/common/symbols.h"

#define AARCH64_TCB_BYTES 16

// Returns the offset of the executable's TLS block from the thread pointer. On x86-64 the block
// ends at the thread pointer, and on arm64 it follows the TCB. On both it keeps its alignment from
// the file.
static int64_t get_executable_tls_offset(const struct elf *elf, const struct elf_segment *tls)
{
	uint64_t mask = MAX(tls->alignment, 1) - 1;
	if (elf->machine == EM_AARCH64)
		return AARCH64_TCB_BYTES + ((tls->elf_vaddr - AARCH64_TCB_BYTES) & mask);
	return -(tls->memory_size + (-(tls->elf_vaddr + tls->memory_size) & mask));
}

// Returns TLS_LOCAL_EXEC for any other relocation type.
static enum tls_model get_tls_model(const struct elf *elf, uint32_t type)
{
	bool is_aarch64 = elf->machine == EM_AARCH64;
	if (type == (is_aarch64 ? R_AARCH64_TLS_TPREL : R_X86_64_TPOFF64))
		return TLS_INITIAL_EXEC;
	if (type == (is_aarch64 ? R_AARCH64_TLSDESC : R_X86_64_TLSDESC))
		return TLS_DESCRIPTOR;
	if (type == (is_aarch64 ? R_AARCH64_TLS_DTPMOD : R_X86_64_DTPMOD64))
		return TLS_DYNAMIC;
	return TLS_LOCAL_EXEC;
}

// Selects a relocation by its symbol's `name` or, if that is 0, by `slot_vaddr`. If both are 0,
// selects that of the local-dynamic model, which yields the start of the file's own TLS block.
struct relocation_query {
	const struct table *table;
	struct tls_variable *variable;
	uint32_t name;
	uint64_t slot_vaddr;
};

static bool is_local_dynamic(const struct elf *elf, const struct runtime_relocation *relocation)
{
	uint64_t block_offset;
	return !relocation->name && get_tls_model(elf, relocation->type) == TLS_DYNAMIC &&
	       elf_read_vaddr(elf, relocation->elf_vaddr + 8, 8, &block_offset) >= 0 &&
	       !block_offset;
}

static void match_slot(void *context, const struct runtime_relocation *relocation)
{
	const struct relocation_query *query = context;
	enum tls_model model = get_tls_model(query->table->elf, relocation->type);
	bool matches = query->name ? !relocation->addend && relocation->name == query->name
				   : relocation->elf_vaddr == query->slot_vaddr;
	if (!query->name && !query->slot_vaddr)
		matches = is_local_dynamic(query->table->elf, relocation);
	if (model == TLS_LOCAL_EXEC || !matches)
		return;
	query->variable->model = model;
	query->variable->offset = table_get_mapping_offset(query->table, relocation->elf_vaddr);
}

// Detects musl by the C library's soname in the dynamic string table `names`.
static bool is_for_musl(const struct buffer *names)
{
	static const char alpine[] = "\0libc.musl-", upstream[] = "\0libc.so";
	return memmem(names->data, names->size, alpine, sizeof(alpine) - 1) ||
	       memmem(names->data, names->size, upstream, sizeof(upstream));
}

// Leaves the access model and offset of query.variable unchanged if no relocation matches.
static int find_tls_relocation(struct relocation_query query)
{
	const struct elf *elf = query.table->elf;
	const struct elf_section *table = elf_find_section_by_type(elf, SHT_DYNSYM);
	const struct elf_section *names = table ? elf_get_linked_section(elf, table) : NULL;
	if (!names || elf->word_size != 8)
		return -ENOENT;
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	int r = elf_read_section(elf, names, &bytes);
	if (r < 0)
		return r;
	query.variable->musl = is_for_musl(&bytes);
	return runtime_relocations_visit(elf, match_slot, &query);
}

int tls_find(const struct table *t, const struct elf_symbol *variable, struct tls_variable *ret)
{
	const struct elf_segment *tls = elf_find_segment_by_type(t->elf, PT_TLS);
	if (!tls || variable->type != STT_TLS)
		return -ENOENT;
	*ret = (struct tls_variable){ get_executable_tls_offset(t->elf, tls) +
				      variable->elf_vaddr };
	return find_tls_relocation((struct relocation_query){ t, ret, .name = variable->name });
}

int tls_find_by_slot(const struct table *t, uint64_t elf_vaddr, struct tls_variable *ret)
{
	*ret = (struct tls_variable){};
	int r = find_tls_relocation((struct relocation_query){ t, ret, .slot_vaddr = elf_vaddr });
	return r == 0 && ret->model == TLS_LOCAL_EXEC ? -ENOENT : r;
}

int tls_find_block(const struct table *t, struct tls_variable *ret)
{
	const struct elf_segment *tls = elf_find_segment_by_type(t->elf, PT_TLS);
	if (!tls)
		return -ENOENT;
	*ret = (struct tls_variable){ get_executable_tls_offset(t->elf, tls) };
	return find_tls_relocation((struct relocation_query){ t, ret });
}
