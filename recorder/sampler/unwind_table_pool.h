// Allocates unwind tables in BPF memory, and manages the state of the file slots that publish them.
//
// Tables are allocated first-fit in one range of words, which is backed by slabs on demand. When
// the budget is reached, tables without recent samples are evicted. Thread-safe.
#pragma once

#include "recorder/ipc/examiner_client.h"
#include "recorder/sampler/sampler.h"

struct unwind_table_pool;

int unwind_table_pool_new(struct sampler *sampler, uint64_t budget_bytes,
			  struct unwind_table_pool **ret);

// Returns whether `file_id` needs a table. If so, its state is now TABLE_LOADING, and the caller
// must call unwind_table_pool_end_load().
bool unwind_table_pool_begin_load(struct unwind_table_pool *pool, uint32_t file_id);

// Copies the table from `response` into the pool. With `is_preload`, evicts nothing and uses only
// the first half of the budget. -ENOSPC: the table does not fit. -ECHILD: invalid response.
int unwind_table_pool_read_table(struct unwind_table_pool *pool, uint32_t file_id,
				 const struct job_response *response, bool is_preload);

// Publishes `state`. With TABLE_UNKNOWN, the file's next sample sends a new file record.
void unwind_table_pool_end_load(struct unwind_table_pool *pool, uint32_t file_id,
				enum table_state state);

// Returns the array of each slot's last use, in CLOCK_BOOTTIME seconds. The caller updates it.
uint32_t *unwind_table_pool_get_use_times(struct unwind_table_pool *pool);

// Resets a TABLE_OVER_BUDGET slot to TABLE_UNKNOWN if its table would now fit.
void unwind_table_pool_retry(struct unwind_table_pool *pool, uint32_t slot);

// Frees `slot` and its table. Returns false, and does nothing, while the table is loading.
bool unwind_table_pool_free_slot(struct unwind_table_pool *pool, uint32_t slot);

// Returns whether there are unused slabs after the last table. unwind_table_pool_trim() frees them,
// and blocks.
bool unwind_table_pool_can_trim(struct unwind_table_pool *pool);
void unwind_table_pool_trim(struct unwind_table_pool *pool);

// Returns the number of evictions since the previous call.
uint64_t unwind_table_pool_take_evictions(struct unwind_table_pool *pool);
