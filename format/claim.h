// A claim: an uploader's exclusive lock on one sealed segment. While it is held, no other uploader
// takes the segment and the recorder does not evict it. It is a flock(), so it ends with the
// process.
//
// Every state change is one rename or unlink, which succeeds on a full disk. None is synced: after
// a power failure a segment may be sent again.
#pragma once

#include "format/spool.h"

struct claim {
	const struct spool *spool;
	struct spool_entry entry;
	struct file_range file; // for spool_entry_decode()
};

// -EWOULDBLOCK: another process holds the claim. -ENOENT: the segment was deleted or renamed after
// it was listed. -EBADMSG: not a regular file.
int claim_take(const struct spool *s, const struct spool_entry *entry, struct claim *ret);

// Releases the claim without moving the segment. Idempotent, and safe on a zeroed claim.
void claim_release(struct claim *c);

// The following functions retain the claim and update c->entry.
int claim_record_progress(struct claim *c, uint32_t done, uint8_t attempts);
int claim_delete(struct claim *c);

// Renames the segment to `marker_name` (eviction.h), or deletes it if the rename fails.
int claim_evict(struct claim *c, const char *marker_name);

// Moves the segment to sent/ or back to ready/, and resets its attempt count.
int claim_move(struct claim *c, enum spool_area to);

// Moves the segment to rejected/, and writes `reason` to a file alongside it if disk space allows.
int claim_reject(struct claim *c, const char *reason);

// Seals the segments that a crashed recorder left in open/. Returns the number that remain because
// this user may not move them; the next recorder seals those.
int spool_recover(const struct spool *s);
