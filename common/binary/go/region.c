#include "common/binary/go/region.h"

#include "common/binary/elf/elf.h"

int go_region_init(struct go_region *region, const struct file_range *file, uint64_t file_off,
		   uint64_t size)
{
	if (!size || file_off > file->size || size > file->size - file_off)
		return -EBADMSG;
	size = MIN(size, ELF_READ_MAX);
	*region = (struct go_region){
		.file = { file->fd, file->offset + file_off, size },
		.bytes = malloc(size),
		.loaded = calloc(size / GO_CHUNK_SIZE + 1, sizeof(bool)),
	};
	if (region->bytes && region->loaded)
		return 0;
	go_region_deinit(region);
	return -ENOMEM;
}

void go_region_deinit(struct go_region *region)
{
	free(region->bytes);
	free(region->loaded);
	*region = (struct go_region){};
}

bool go_region_load(struct go_region *region, uint64_t offset, uint64_t size)
{
	for (uint64_t chunk = offset / GO_CHUNK_SIZE; chunk * GO_CHUNK_SIZE < offset + size;
	     chunk++) {
		if (region->loaded[chunk])
			continue;
		uint64_t start = chunk * GO_CHUNK_SIZE;
		size_t n = MIN(GO_CHUNK_SIZE, region->file.size - start);
		if (file_range_read(&region->file, start, n, region->bytes + start) < 0)
			return false;
		region->loaded[chunk] = true;
		region->memory += n;
	}
	return true;
}
