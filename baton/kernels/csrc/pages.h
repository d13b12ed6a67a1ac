/* Finding a sequence's tokens in the paged cache. */
#pragma once

#include "kv_rows.h"

enum { KEYS, VALUES };

/* Walks the keys or the values of one KV head, token by token. Only slots that it is asked for are ever read, so
 * whatever lies in the rest of a block cannot reach a result. */
typedef struct {
    char *pool;
    const int64_t *block;
    long slot, block_size, token_bytes;
} Cursor;

INLINE Cursor seek(const Attention *a, const Span *span, int side, long kv_head, long position) {
    long token_bytes = row_bytes(a->head_dim, format_of(a));
    return (Cursor){
        .pool = (char *)a->pages + (side * a->kv_heads + kv_head) * a->pool_slots * token_bytes,
        .block = a->blocks + span->table + position / a->block_size,
        .slot = position % a->block_size,
        .block_size = a->block_size,
        .token_bytes = token_bytes,
    };
}

INLINE char *next_token(Cursor *cursor) {
    char *token = cursor->pool + (*cursor->block * cursor->block_size + cursor->slot) * cursor->token_bytes;
    if (++cursor->slot == cursor->block_size) cursor->slot = 0, cursor->block++;
    return token;
}

/* The first token that the query at `position` sees. The blocks before it may have been freed. */
INLINE long window_start(const Attention *a, long position) {
    return a->window ? greater(0, position + 1 - a->window) : 0;
}

/* Head `head` of a row of qkv, counting the query heads, then the key heads, then the value heads. */
INLINE float *qkv_head(const Attention *a, long row, long head) {
    return a->qkv + (row * (a->heads + a->kv_projections * a->kv_heads) + head) * a->head_dim;
}
