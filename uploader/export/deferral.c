#include "uploader/export/deferral.h"

#include "common/clock.h"

#define EXPONENT_MAX 8		 // to 256 s
#define SEQUENCES_MAX (1u << 17) // two weeks; an evicted segment is merely read again

void deferral_deinit(struct deferral *d)
{
	interner_deinit(&d->sequences);
	*d = (struct deferral){};
}

void deferral_extend(struct deferral *d, uint64_t from_ns)
{
	d->until_ns = from_ns + (NS_PER_S << MIN(d->extension_count, EXPONENT_MAX));
	d->extension_count++;
	if (interner_count(&d->sequences) > SEQUENCES_MAX)
		interner_clear(&d->sequences);
}

bool deferral_is_active(const struct deferral *d)
{
	return d->until_ns && clock_ns(CLOCK_MONOTONIC) < d->until_ns;
}

void deferral_add_segment(struct deferral *d, uint64_t sequence)
{
	interner_add(&d->sequences, &sequence, sizeof(sequence), &(uint32_t){ 0 });
}

bool deferral_has_segment(const struct deferral *d, uint64_t sequence)
{
	return deferral_is_active(d) &&
	       interner_find(&d->sequences, &sequence, sizeof(sequence), &(uint32_t){ 0 });
}
