#include <sys/mman.h>
#include <zlib.h>
#include <zstd.h>

#include "common/binary/elf/handle.h"
#include "common/sorted.h"
#include "tests/unit/unit.h"
#include "uploader/symbolizer/core/section.h"
#include "uploader/symbolizer/file_cache.h"

#define SECTION_SIZE (20 * MIB) // too large to be loaded entirely

static uint8_t get_expected_byte(uint64_t offset)
{
	return offset % 251 ^ offset >> 13;
}

// The caller closes the section's descriptor.
static void open_section(enum compression compression, struct section *ret)
{
	_cleanup_free_ uint8_t *contents = malloc(SECTION_SIZE), *compressed = malloc(SECTION_SIZE);
	for (size_t i = 0; i < SECTION_SIZE; i++)
		contents[i] = get_expected_byte(i);
	uLongf size = SECTION_SIZE;
	if (compression == COMPRESSION_ZLIB)
		assert_int_equal(compress2(compressed, &size, contents, SECTION_SIZE, 1), Z_OK);
	else if (compression == COMPRESSION_ZSTD)
		size = ZSTD_compress(compressed, SECTION_SIZE, contents, SECTION_SIZE, 1);
	int fd = memfd_create("section", MFD_CLOEXEC);
	assert_int_equal(write_all(fd, compression ? compressed : contents, size), 0);
	*ret = (struct section){ { { fd, 0, size }, compression, SECTION_SIZE }, SECTION_SIZE };
}

static void close_section(struct section *s)
{
	close(s->stored.bytes.fd);
	section_deinit(s);
}

static void check_view(struct section *s, uint64_t offset, uint64_t size)
{
	struct cursor c = section_view(s, offset, size);
	assert_in_range(c.left, MIN(size, SECTION_SIZE - offset), SECTION_SIZE - offset);
	for (size_t i = 0; i < c.left; i += 1 + c.left / 64)
		assert_int_equal(c.pos[i], get_expected_byte(offset + i));
	assert_int_equal(c.pos[c.left - 1], get_expected_byte(offset + c.left - 1));
}

static void test_random_reads_do_not_decompress_the_entire_section(void **state)
{
	for (enum compression compression = COMPRESSION_NONE; compression <= COMPRESSION_ZSTD;
	     compression++) {
		_cleanup_(close_section) struct section s;
		open_section(compression, &s);
		uint64_t seed = compression;
		for (int i = 0; i < 100; i++) {
			section_release_memory(&s);
			check_view(&s, random_next(&seed) % SECTION_SIZE,
				   1 + random_next(&seed) % (300 * KIB));
			assert_true(i < 20 || s.bytes_processed < SECTION_SIZE * 2 / 3);
		}
		check_view(&s, SECTION_SIZE - 1, 100);
		assert_true(section_view(&s, SECTION_SIZE, 1).failed);
		assert_int_equal(s.error, 0);
	}
}

// The access pattern of a table in which each unit has a large contribution that it reads in random
// order.
static void test_short_backward_seeks_do_not_restart_the_stream(void **state)
{
	for (enum compression compression = COMPRESSION_ZLIB; compression <= COMPRESSION_ZSTD;
	     compression++) {
		_cleanup_(close_section) struct section s;
		open_section(compression, &s);
		uint64_t seed = compression;
		for (uint64_t chunk_off = 0; chunk_off < SECTION_SIZE; chunk_off += MIB)
			for (int i = 0; i < 200; i++)
				check_view(&s, chunk_off + random_next(&seed) % MIB, 4);
		assert_true(s.bytes_processed < 3 * SECTION_SIZE &&
			    section_get_memory_usage(&s) < SECTION_SIZE);
	}
}

static void test_sort_is_stable_and_bounds_match_its_order(void **state)
{
	uint64_t seed = 1;
	for (unsigned bits = 1; bits <= 64; bits += 9) {
		_cleanup_vec_ VEC(struct query_address) v = {};
		for (size_t i = 0; i < 20 * bits; i++)
			assert_int_equal(vec_push(&v,
						  (struct query_address){
							  random_next(&seed) >> (64 - bits), i }),
					 0);
		assert_int_equal(vec_sort_by_key(&v), 0);
		for (size_t i = 1; i < v.count; i++) {
			struct query_address a = v.items[i - 1], b = v.items[i];
			assert_true(a.address < b.address ||
				    (a.address == b.address && a.index < b.index));
			if (a.address < b.address)
				assert_true(vec_lower_bound(&v, b.address) == i &&
					    vec_upper_bound(&v, a.address) == i);
		}
		assert_int_equal(vec_upper_bound(&v, UINT64_MAX), v.count);
	}
}

// Resolves each address to a frame whose line number equals the address.
static void resolve_missing(struct result_store *store, const struct query *q)
{
	_cleanup_(lookup_deinit) struct lookup l = { q->missing.items, q->missing.count };
	_cleanup_(result_block_deinit) struct result_block block = {};
	assert_int_equal(lookup_init(&l), 0);
	for (size_t i = 0; i < l.count; i++)
		lookup_set_result(&l, i, &(struct source_frame){ .line = l.addresses[i] }, 1);
	assert_int_equal(
		result_block_finalize(&l, false, &block) ?: result_store_add(store, &block), 0);
}

static void test_result_store_merges_batches(void **state)
{
	_cleanup_(result_store_deinit) struct result_store store = {};
	uint64_t seed = 1, addresses[200];
	for (size_t count = 1; count < ARRAY_SIZE(addresses); count += 7) {
		_cleanup_(query_deinit) struct query q = {};
		for (size_t i = 0; i < count; i++)
			assert_int_equal(query_add(&q, addresses[i] = random_next(&seed) % 3000),
					 0);
		assert_int_equal(result_store_query(&store, &q), 0);
		resolve_missing(&store, &q);
		assert_int_equal(result_store_query(&store, &q), 0);
		assert_int_equal(q.missing.count, 0);
		for (size_t i = 0; i < count; i++)
			assert_int_equal(q.results.items[i].frames[0].line, addresses[i]);
	}
}

static void test_file_cache_evicts_unused_and_expired_entries(void **state)
{
	_cleanup_(symbol_file_cache_deinit) struct symbol_file_cache cache = {};
	const struct cache_key hot_key = { 1, 1 };
	symbol_file_cache_get(&cache, &hot_key)->has_no_file = true;
	for (uint64_t i = 0; i < 200; i++) {
		struct symbol_file_cache_entry *entry =
			symbol_file_cache_get(&cache, &(struct cache_key){ i });
		entry->store.memory = MIB;
		symbol_file_cache_trim(&cache, entry);
		assert_true(symbol_file_cache_get(&cache, &hot_key)->has_no_file);
	}
	assert_in_range(cache.entries.count, 10, 30);
	uint64_t created_ns = cache.entries.items[0].created_ns;
	symbol_file_cache_expire(&cache, created_ns + 3600 * NS_PER_S);
	assert_false(symbol_file_cache_get(&cache, &hot_key)->has_no_file);
}

static const char BUILD_ID_NOTE[] = "\4\0\0\0\5\0\0\0\3\0\0\0GNU\0build"; // without padding

struct test_elf {
	Elf64_Ehdr ehdr;
	Elf64_Phdr note_segment;
	char note[sizeof(BUILD_ID_NOTE)], names[16];
	Elf64_Shdr sections[2];
};

static struct test_elf make_test_elf(void)
{
	struct test_elf image = {
		.ehdr = { .e_ident = ELFMAG "\2\1\1",
			  .e_phoff = offsetof(struct test_elf, note_segment),
			  .e_shoff = offsetof(struct test_elf, sections),
			  .e_phentsize = sizeof(Elf64_Phdr),
			  .e_phnum = 1,
			  .e_shentsize = sizeof(Elf64_Shdr),
			  .e_shnum = 2,
			  .e_shstrndx = 1 },
		.note_segment = { .p_type = PT_NOTE,
				  .p_offset = offsetof(struct test_elf, note),
				  .p_filesz = sizeof(BUILD_ID_NOTE) - 1 },
		.names = "\0.shstrtab",
		.sections[1] = { .sh_name = 1,
				 .sh_type = SHT_STRTAB,
				 .sh_offset = offsetof(struct test_elf, names),
				 .sh_size = sizeof(image.names) },
	};
	memcpy(image.note, BUILD_ID_NOTE, sizeof(BUILD_ID_NOTE));
	return image;
}

// Parses `image` as a file and as a pack member, in a sparse range large enough for any table.
// `expected` is the section count, or the error of elf_new().
static void check_parse(struct test_elf image, int expected)
{
	for (uint64_t offset = 0; offset <= 13; offset += 13) {
		_cleanup_close_ int fd = memfd_create("elf", MFD_CLOEXEC);
		assert_int_equal(pwrite(fd, &image, sizeof(image), offset), sizeof(image));
		assert_int_equal(ftruncate(fd, offset + GIB), 0);
		_cleanup_(elf_freep) struct elf *elf = NULL;
		assert_int_equal(elf_new(&(struct file_range){ fd, offset, GIB }, &elf),
				 MIN(expected, 0));
		if (!elf)
			continue;
		assert_int_equal(elf->segment_count, 1);
		assert_int_equal(elf->section_count, expected);
		if (expected) {
			assert_string_equal(elf->sections[1].name, ".shstrtab");
			continue;
		}
		_cleanup_(buffer_deinit) struct buffer id = {};
		assert_int_equal(elf_read_note(elf, "GNU", NT_GNU_BUILD_ID, &id), 0);
		assert_int_equal(id.size, 5);
		assert_memory_equal(id.data, "build", 5);
	}
}

static void test_extended_section_count_is_capped(void **state)
{
	struct test_elf image = make_test_elf();
	image.ehdr.e_shnum = 0;
	image.ehdr.e_shstrndx = SHN_XINDEX;
	image.sections[0] = (Elf64_Shdr){ .sh_size = ELF_SECTIONS_MAX, .sh_link = 1 };
	check_parse(image, ELF_SECTIONS_MAX);
	image.sections[0].sh_size++;
	check_parse(image, 0);
}

#define CHECK_PARSE_WITH(member, value, expected)        \
	do {                                             \
		struct test_elf image = make_test_elf(); \
		image.member = value;                    \
		check_parse(image, expected);            \
	} while (0)

static void test_corrupt_section_table_is_treated_as_absent(void **state)
{
	check_parse(make_test_elf(), 2);
	CHECK_PARSE_WITH(ehdr.e_ident[EI_VERSION], 0, 2);
	CHECK_PARSE_WITH(ehdr.e_shoff, 0, 0);
	CHECK_PARSE_WITH(ehdr.e_shoff, GIB - 1, 0);
	CHECK_PARSE_WITH(ehdr.e_shentsize, 1, 0);
	CHECK_PARSE_WITH(ehdr.e_shstrndx, 2, 0);
	CHECK_PARSE_WITH(sections[1].sh_size, 17 * MIB, 0);
}

static void test_unsupported_elf_header_is_rejected(void **state)
{
	CHECK_PARSE_WITH(ehdr.e_ident[EI_MAG1], 'X', -EBADMSG);
	CHECK_PARSE_WITH(ehdr.e_ident[EI_CLASS], ELFCLASSNUM, -EBADMSG);
	CHECK_PARSE_WITH(ehdr.e_ident[EI_DATA], ELFDATA2MSB, -EBADMSG);
	CHECK_PARSE_WITH(ehdr.e_phoff, GIB - 1, -EBADMSG);
	CHECK_PARSE_WITH(ehdr.e_phentsize, 1, -EBADMSG);
	CHECK_PARSE_WITH(ehdr.e_phnum, PN_XNUM, -EBADMSG);
}

static void test_entire_section_read_validates_the_stream_length(void **state)
{
	static const char text[] = "the contents of a section";
	static const struct {
		int size_error, removed_bytes, limit, expected;
	} cases[] = {
		{ 0, 0, sizeof(text), 0 }, { 0, 0, sizeof(text) - 1, -EFBIG },
		{ -1, 0, 100, -EBADMSG },  { 1, 0, 100, -EBADMSG },
		{ 0, 1, 100, -EBADMSG },
	};
	for (size_t i = 0; i < 2 * ARRAY_SIZE(cases); i++) {
		bool is_zstd = i % 2;
		struct {
			Elf64_Chdr header;
			uint8_t stream[100];
		} image = { { is_zstd ? 2 : ELFCOMPRESS_ZLIB,
			      .ch_size = sizeof(text) + cases[i / 2].size_error } };
		uLongf size = sizeof(image.stream);
		if (is_zstd)
			size = ZSTD_compress(image.stream, size, text, sizeof(text), 1);
		else
			assert_int_equal(compress(image.stream, &size, (void *)text, sizeof(text)),
					 Z_OK);
		size += sizeof(image.header) - cases[i / 2].removed_bytes;
		_cleanup_close_ int fd = memfd_create("section", MFD_CLOEXEC);
		assert_int_equal(write_all(fd, &image, size), 0);

		struct elf elf = { { fd, 0, size }, .word_size = 8 };
		struct elf_section section = { "", .flags = SHF_COMPRESSED, .size = size };
		_cleanup_(buffer_deinit) struct buffer out = {};
		int r = elf_read_section_decompressed(&elf, &section, cases[i / 2].limit, &out);
		assert_int_equal(r, cases[i / 2].expected);
		assert_int_equal(out.size, r == 0 ? sizeof(text) : 0);
		assert_memory_equal(out.data, text, out.size);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_random_reads_do_not_decompress_the_entire_section),
		cmocka_unit_test(test_short_backward_seeks_do_not_restart_the_stream),
		cmocka_unit_test(test_sort_is_stable_and_bounds_match_its_order),
		cmocka_unit_test(test_result_store_merges_batches),
		cmocka_unit_test(test_file_cache_evicts_unused_and_expired_entries),
		cmocka_unit_test(test_extended_section_count_is_capped),
		cmocka_unit_test(test_corrupt_section_table_is_treated_as_absent),
		cmocka_unit_test(test_unsupported_elf_header_is_rejected),
		cmocka_unit_test(test_entire_section_read_validates_the_stream_length),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
