// `bobbin symbolize`: symbolizes addresses in one file.
#include <ctype.h>
#include <inttypes.h>
#include <poll.h>

#include "common/log.h"
#include "common/options.h"
#include "uploader/cli/commands.h"
#include "uploader/cli/symbolize_output.h"
#include "uploader/symbolizer/object.h"

#define BATCH_MAX (1u << 20)
#define INPUT_CHUNK (64 * KIB)
#define TOKEN_MAX 64
#define STORE_MEMORY_MAX (256 * MIB)

// A client that writes this many bytes at once is not interactive. Wait for more input, because
// each batch costs a pass over the debug data.
#define BULK_SIZE 512
#define BULK_WAIT_MS 50

struct session {
	struct object *object;
	struct result_store store;
	struct symbolize_output output;
	struct query batch;

	char token[TOKEN_MAX + 1];
	size_t token_size;
	uint64_t line, invalid_count;
};

static void session_deinit(struct session *s)
{
	object_free(s->object);
	result_store_deinit(&s->store);
	symbolize_output_deinit(&s->output);
	query_deinit(&s->batch);
}

static bool parse_address(const char *text, size_t size, uint64_t *ret)
{
	size_t i = size > 2 && text[0] == '0' && (text[1] | 0x20) == 'x' ? 2 : 0;
	for (*ret = 0; i < size; i++) {
		uint8_t c = text[i];
		if (!isxdigit(c) || *ret >> 60)
			return false;
		*ret = *ret << 4 | ((c & 0xf) + 9 * (c >> 6));
	}
	return size > 0;
}

static int symbolize_batch(struct session *s)
{
	if (s->store.memory > STORE_MEMORY_MAX)
		result_store_deinit(&s->store);
	int r = object_resolve_query(s->object, &s->store, &s->batch);
	if (r < 0)
		return log_errno(r, "cannot symbolize the addresses");
	r = symbolize_output_print(&s->output, s->batch.results.items, s->batch.results.count);
	s->batch.addresses.count = 0;
	return r < 0 ? log_errno(r, "cannot write to standard output") : 0;
}

// An invalid token gets an empty result, so that an interactive client stays synchronized.
static int finish_token(struct session *s)
{
	size_t size = s->token_size;
	s->token[MIN(size, TOKEN_MAX)] = 0;
	s->token_size = 0;
	const char *token = skip_prefix(s->token, "\xef\xbb\xbf") ?: s->token;
	uint64_t address;
	if (size == (size_t)(token - s->token))
		return 0;
	if (size > TOKEN_MAX || !parse_address(token, size - (token - s->token), &address)) {
		if (!s->invalid_count++)
			log_error("line %" PRIu64 ": '%s' is not an address: expected hex, such as "
				  "0x1a2b, in ASCII or UTF-8",
				  s->line + 1, token);
		address = SYMBOLIZE_INVALID_ADDRESS;
	}
	if (query_add(&s->batch, address) < 0)
		return log_errno(-ENOMEM, "cannot read the addresses");
	return s->batch.addresses.count < BATCH_MAX ? 0 : symbolize_batch(s);
}

static int tokenize_input(struct session *s, const char *text, size_t size)
{
	for (size_t i = 0; i < size; i++) {
		if (!isspace((uint8_t)text[i]) && text[i] != ',') {
			s->token[MIN(s->token_size, TOKEN_MAX)] = text[i];
			s->token_size++;
			continue;
		}
		int r = finish_token(s);
		if (r < 0)
			return r;
		s->line += text[i] == '\n';
	}
	return 0;
}

static int symbolize_stdin(struct session *s)
{
	char text[INPUT_CHUNK];
	for (size_t pending = 0;;) {
		ssize_t size = TEMP_FAILURE_RETRY(read(STDIN_FILENO, text, sizeof(text)));
		if (size < 0)
			return log_errno(-errno, "cannot read standard input");
		if (size == 0)
			return finish_token(s) ?: symbolize_batch(s);
		int r = tokenize_input(s, text, size);
		pending += size;

		struct pollfd input = { STDIN_FILENO, POLLIN };
		if (r == 0 && poll(&input, 1, pending >= BULK_SIZE ? BULK_WAIT_MS : 0) <= 0) {
			r = symbolize_batch(s);
			pending = 0;
		}
		if (r < 0)
			return r;
	}
}

static int run_session(const struct command_spec *command, struct symbol_context *context,
		       const char *exe, bool json, char **operands)
{
	_cleanup_(session_deinit) struct session s = {};
	for (char **operand = operands; *operand; operand++) {
		char *text = *operand + strspn(*operand, " \t");
		size_t size = strlen(text);
		while (size && (isspace((uint8_t)text[size - 1]) || text[size - 1] == ','))
			size--;
		uint64_t address;
		if (!parse_address(text, size, &address))
			return usage_error(command, "'%s' is not an address in hex", *operand);
		if (query_add(&s.batch, address) < 0)
			return EXIT_FAILURE;
	}

	_cleanup_(symbol_file_freep) struct symbol_file *file = NULL;
	if (symbol_context_check(context) < 0 || symbol_file_open_program(exe, &file) < 0)
		return EXIT_FAILURE;
	symbolize_output_init(&s.output, file, json);
	int r = object_new(context, &file, (struct object_origin){}, &s.object);
	if (r < 0)
		log_errno(r, "cannot read %s", exe);
	else
		r = *operands ? symbolize_batch(&s) : symbolize_stdin(&s);
	if (s.invalid_count > 1)
		log_error("%" PRIu64 " tokens in total were not addresses", s.invalid_count);
	return r < 0 || s.invalid_count ? EXIT_FAILURE : EXIT_SUCCESS;
}

int command_symbolize(int argc, char **argv)
{
	_cleanup_(symbol_context_deinit) struct symbol_context context = {};
	_cleanup_(string_list_deinit) struct string_list debug_dirs = {};
	struct symbolizer_options *o = &context.options;
	const char *exe = NULL;
	bool json = false;
	const struct option_spec options[] = {
		{ "exe", OPTION_STRING, &exe, "FILE", "The program, library or debug file", 'e' },
		{ "json", OPTION_FLAG, &json, NULL, "Print one JSON object for each address" },
		{ "debug-dir", OPTION_STRINGS, &debug_dirs, "DIR",
		  "Search DIR for debug files first; may be repeated" },
		{ "no-inlines", OPTION_FLAG, &o->no_inlines, NULL,
		  "Print only the function that the others were inlined into" },
		{ "no-demangle", OPTION_FLAG, &o->no_demangle, NULL,
		  "Do not demangle C++ and Rust names" },
		{ "no-cache", OPTION_FLAG, &o->no_cache, NULL, "Neither read nor write the cache" },
		{},
	};
	const struct command_spec command = {
		.name = "bobbin symbolize",
		.usage = "--exe FILE [OPTION...] [ADDRESS...]",
		.description =
			"Prints the function, file and line of each ELF virtual address, given in hex.\n"
			"Without an ADDRESS, reads addresses from standard input line by line.",
		.examples = "  bobbin symbolize --exe ./server 0x4011a6\n"
			    "  bobbin symbolize --exe ./server --json < addresses.txt",
		.options = options,
	};
	int first = options_parse(&command, argc, argv);
	if (!exe)
		return usage_error(&command, "--exe FILE is required");
	o->debug_dirs = debug_dirs.items;
	o->debug_dir_count = debug_dirs.count;
	return run_session(&command, &context, exe, json, argv + first);
}
