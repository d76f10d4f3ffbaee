// Uploads the segments in a spool's ready/ directory. Several uploaders can share one spool.
//
// The functions log their errors, and return those of sender_deliver().
#pragma once

#include "uploader/export/sender.h"

struct queue {
	struct sender *sender;
	const char *path;
	struct spool *spool;
	struct input *bundles;
	struct spool_entries list;
	size_t busy_count, unreadable_count, deferred_count; // skipped segments of `list`
	bool warned_unreadable;
	int unsealed_count; // open segments of a crashed recorder that this user cannot move
};

// `q` must be zero-initialized.
int queue_open(struct queue *q, struct sender *sender, const char *path);
void queue_close(struct queue *q);

// Moves the segments in rejected/ back to ready/.
int queue_restore_rejected(struct queue *q);

// Sends all queued segments, oldest first. Also returns -EAGAIN if some could not be claimed or
// sealed.
int queue_drain(struct queue *q);

// Watches the spool and uploads new segments until shutdown is requested.
int queue_serve(struct queue *q);
