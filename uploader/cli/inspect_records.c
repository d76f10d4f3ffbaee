#include "uploader/cli/inspect_records.h"

#include "common/log.h"
#include "common/text.h"
#include "format/block.h"
#include "uploader/output/json.h"

struct record_printer {
	struct output *out;
	bool json;
};

// This, put_name() and put_number() are inlined so that the lengths of literals are constants.
static inline __attribute__((always_inline)) void put_text(const struct record_printer *printer,
							   const char *text)
{
	buffer_append(&printer->out->pending, text, strlen(text));
}

static void begin_record(const struct record_printer *printer, const char *kind)
{
	put_text(printer, printer->json ? "{\"record\":\"" : "");
	put_text(printer, kind);
	put_text(printer, printer->json ? "\"" : "");
}

static void end_record(const struct record_printer *printer)
{
	put_text(printer, printer->json ? "}\n" : "\n");
	output_drain(printer->out);
}

static inline __attribute__((always_inline)) void put_name(const struct record_printer *printer,
							   const char *name)
{
	printer->json ? put_text(printer, ",\"") : put_text(printer, " ");
	put_text(printer, name);
	printer->json ? put_text(printer, "\":") : put_text(printer, "=");
}

// Called millions of times; printf() would dominate the run time.
static inline __attribute__((always_inline)) void put_number(const struct record_printer *printer,
							     const char *name, uint64_t value)
{
	char digits[20], *digits_end = digits + sizeof(digits), *first = digits_end;
	do
		*--first = '0' + value % 10;
	while (value /= 10);
	put_name(printer, name);
	buffer_append(&printer->out->pending, first, digits_end - first);
}

static void put_string(const struct record_printer *printer, const char *name, const char *value)
{
	put_name(printer, name);
	json_append_string(&printer->out->pending, value);
}

static void put_hex(const struct record_printer *printer, const char *name, const uint8_t *bytes,
		    size_t size)
{
	char text[2 * GNU_BUILD_ID_MAX + 1];
	put_string(printer, name, hex_encode(bytes, size, text));
}

static void print_header(const struct record_printer *printer, const struct input *in,
			 const struct segment *s)
{
	begin_record(printer, "segment");
	put_string(printer, "folder", spool_area_name(input_get_entry(in)->area));
	put_string(printer, "name", spool_entry_name(input_get_entry(in)).text);
	put_number(printer, "sequence", s->sequence);
	put_number(printer, "start_unix_ns", s->start_unix_ns);
	put_number(printer, "end_unix_ns", s->end_unix_ns);
	put_number(printer, "period_ns", s->period_ns);
	put_number(printer, "recording_start_unix_ns", s->recording.start_unix_ns);
	put_number(printer, "interrupted", s->recording.is_interrupted);
	put_number(printer, "finished", s->finished);
	put_number(printer, "damaged_bytes", s->damaged_bytes);
	end_record(printer);

	begin_record(printer, "host");
	put_string(printer, "id", s->host.id);
	put_string(printer, "name", s->host.name);
	put_string(printer, "arch", s->host.arch);
	put_string(printer, "kernel_release", s->host.kernel_release);
	put_string(printer, "boot_id", s->host.boot_id);
	put_string(printer, "recorder_version", s->host.recorder_version);
	end_record(printer);
}

static int print_blocks(const struct record_printer *printer, const struct file_range *file)
{
	static const char *const states[] = { "good", "broken", "later_release", "noise" };
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	int r = spool_read_bytes(file, &bytes);
	struct cursor remaining = buffer_cursor(&bytes);
	for (struct block block; r == 0 && block_next(&remaining, &block); end_record(printer)) {
		begin_record(printer, "block");
		put_number(printer, "offset", bytes.size - remaining.left - block.size);
		put_number(printer, "bytes", block.size);
		put_string(printer, "state", states[block.state]);
		put_number(printer, "raw_bytes", block.raw_size);
		put_number(printer, "samples_so_far", block.samples);
		put_number(printer, "lost_so_far", block.lost);
	}
	return r;
}

static void print_file(const struct record_printer *printer, size_t index,
		       const struct segment_file *file)
{
	const struct file_identity *id = &file->identity;
	begin_record(printer, "file");
	put_number(printer, "id", index);
	put_string(printer, "path", file->path);
	put_string(printer, "bundle", bundle_state_name(file->bundle));
	put_hex(printer, "content_id", file->content_id.bytes, CONTENT_ID_SIZE);
	put_hex(printer, "htlhash", id->htlhash, HTLHASH_SIZE);
	put_hex(printer, "gnu_build_id", id->gnu_build_id, id->gnu_build_id_size);
	put_string(printer, "go_build_id", id->go_build_id);
	end_record(printer);

	for (const struct code_range *code = id->code; code < id->code + id->code_count; code++) {
		begin_record(printer, "code");
		put_number(printer, "file", index);
		put_number(printer, "offset", code->file_off);
		put_number(printer, "address", code->elf_vaddr);
		put_number(printer, "size", code->size);
		end_record(printer);
	}
}

static void print_tasks(const struct record_printer *printer, const struct segment *s)
{
	vec_foreach(process, &s->processes) {
		begin_record(printer, "process");
		put_number(printer, "id", process - s->processes.items);
		put_number(printer, "pid", process->pid);
		put_number(printer, "exec_count", process->exec_count);
		put_number(printer, "start_boot_ns", process->start_boot_ns);
		put_string(printer, "name", process->name);
		put_string(printer, "executable", process->executable);
		put_string(printer, "cgroup", process->cgroup);
		put_string(printer, "service_name", process->service_name);
		const char *const optional[][2] = {
			{ "invoked_path", process->invoked_path },
			{ "title", process->title },
			{ "pod_directory", process->pod_directory },
			{ "container_log", process->container_log },
		};
		for (size_t i = 0; i < ARRAY_SIZE(optional); i++)
			if (*optional[i][1])
				put_string(printer, optional[i][0], optional[i][1]);
		end_record(printer);
	}
	vec_foreach(thread, &s->threads) {
		begin_record(printer, "thread");
		put_number(printer, "id", thread - s->threads.items);
		put_number(printer, "process", thread->process);
		put_number(printer, "tid", thread->tid);
		put_string(printer, "name", thread->name);
		end_record(printer);
	}
}

static void print_labels(const struct record_printer *printer, const struct segment *s)
{
	vec_foreach(set, &s->label_sets) {
		for (uint32_t i = set->first; i < set->first + set->count; i++) {
			begin_record(printer, "label");
			put_number(printer, "set", set - s->label_sets.items);
			put_string(printer, "key", s->labels.items[i].key);
			put_string(printer, "value", s->labels.items[i].value);
			put_number(printer, "cut", s->labels.items[i].cut);
			end_record(printer);
		}
	}
}

static void print_codes(const struct record_printer *printer, const struct segment *s)
{
	vec_foreach(code, &s->codes) {
		begin_record(printer, "code");
		put_number(printer, "id", code + 1 - s->codes.items);
		put_name(printer, "bytes");
		put_text(printer, "\"");
		for (size_t i = 0; i < code->size; i++)
			put_text(printer, hex_encode(&code->bytes[i], 1, (char[3]){}));
		put_text(printer, "\"");
		end_record(printer);
	}
}

static void print_stacks(const struct record_printer *printer, const struct segment *s)
{
	vec_foreach(frame, &s->frames) {
		begin_record(printer, "frame");
		put_number(printer, "id", frame - s->frames.items);
		put_number(printer, "file", frame->file);
		put_string(printer, "type", frame_type_name(frame->type));
		put_number(printer, "offset", frame->file_off);
		if (frame->code)
			put_number(printer, "code", frame->code);
		end_record(printer);
	}
	for (size_t i = 1; i < s->nodes.count; i++) {
		begin_record(printer, "stack");
		put_number(printer, "id", i);
		put_number(printer, "parent", s->nodes.items[i].parent);
		put_number(printer, "frame", s->nodes.items[i].frame);
		end_record(printer);
	}
}

static void print_samples(const struct record_printer *printer, const struct segment *s)
{
	vec_foreach(sample, &s->samples) {
		begin_record(printer, "sample");
		put_number(printer, "time_unix_ns", sample->time_unix_ns);
		put_string(printer, "kind", sample_kind_name(sample->kind));
		put_number(printer, sample_kind_get_value_unit(sample->kind), sample->value);
		if (sample->extra_count)
			put_number(printer, "count", 1 + sample->extra_count);
		put_number(printer, "thread", sample->thread);
		put_number(printer, "stack", sample->stack);
		put_number(printer, "labels", sample->labels);
		if (sample->truncated)
			put_string(printer, "truncated", truncation_name(sample->truncated));
		if (sample->waker_type) {
			put_string(printer, "waker", waker_type_name(sample->waker_type));
			put_number(printer, "waker_stack", sample->waker_stack);
		}
		end_record(printer);
	}
}

static void print_counters(const struct record_printer *printer, const char *kind,
			   const uint64_t *counts, unsigned count, const char *(*name)(unsigned))
{
	for (unsigned i = 0; i < count; i++) {
		if (!counts[i])
			continue;
		begin_record(printer, kind);
		put_string(printer, "reason", name(i));
		put_number(printer, "count", counts[i]);
		end_record(printer);
	}
}

int inspect_records_print(struct input *in, bool json, struct output *out)
{
	const struct record_printer printer = { out, json };
	while (output_drain(out)) {
		_cleanup_(segment_freep) struct segment *s = NULL;
		int r = input_next(in, &s);
		if (r <= 0)
			return r;
		print_header(&printer, in, s);
		r = print_blocks(&printer, input_get_file(in));
		if (r < 0)
			return log_errno(r, "cannot read %s",
					 spool_entry_name(input_get_entry(in)).text);
		vec_foreach(file, &s->files)
			print_file(&printer, file - s->files.items, file);
		print_tasks(&printer, s);
		print_labels(&printer, s);
		print_codes(&printer, s);
		print_stacks(&printer, s);
		print_samples(&printer, s);
		print_counters(&printer, "loss", s->lost, LOSS_COUNT, loss_name);
		print_counters(&printer, "incident", s->incidents, INCIDENT_COUNT, incident_name);
	}
	return 0;
}
