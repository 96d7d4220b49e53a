// Attention for any GPU, in plain OpenCL C 1.2 and within 32 KB of local memory. WIDTH is 1.
//
// A group of 8 x 8 work-items takes 32 queries. Each item has 4 of them, with an eighth of a block's keys and of the
// values' columns. Rows in local memory are padded with zeros to DEPTH, and by one more vector against bank conflicts.
#include "attention/attention.cl"

#define QUERIES 32
#define DEPTH (((HEAD > VALUE_HEAD ? HEAD : VALUE_HEAD) + 31) / 32 * 32)
#define KEYS (DEPTH > 64 ? 16 : 32)
#define PITCH (DEPTH / 4 + 1)
#define WEIGHT_PITCH (KEYS + 1)
#define FOR_QUERIES(i) UNROLL for (int i = 0; i < 4; i++)
#define FOR_KEYS(j) UNROLL for (int j = 0; j < KEYS / 8; j++)
#define FOR_COLUMNS(c) UNROLL for (int c = 0; c < DEPTH / 32; c++)

FUNCTION void load_rows(local float4 *to, global const IN_TYPE *from, int pitch, uint rows, uint real, uint columns) {
    _Pragma("unroll 8") for (uint i = get_local_id(0); i < rows * DEPTH; i += GROUP_SIZE) {
        const int row = i / DEPTH, column = i % DEPTH;
        const float element = row < real && column < columns ? load_one(from + (row * pitch + column)) : 0.0f;
        ((local float *)to)[row * PITCH * 4 + column] = element;
    }
}

KERNEL attention_tiled(ATTENTION_PARAMETERS) {
    local float4 queries[QUERIES * PITCH], rows[KEYS * PITCH];
    local float weights[QUERIES * WEIGHT_PITCH], shares[QUERIES * 8];
    uint starts[TENSORS];
    const uint first = locate_block(get_group_id(0), g, starts) * QUERIES;
    const uint down = get_local_id(0) / 8, across = get_local_id(0) % 8;
    load_rows(queries, ROW(q, Q, first), g.layouts[Q].across, QUERIES, g.queries - first, HEAD);

    float4 out[4][DEPTH / 32];
    float maximum[4], total[4];
    FOR_QUERIES(i) {
        maximum[i] = -INFINITY, total[i] = 0;
        FOR_COLUMNS(c) out[i][c] = 0;
    }
    for (uint first_key = 0; first_key < g.keys; first_key += KEYS) {
        load_rows(rows, ROW(k, K, first_key), g.layouts[K].across, KEYS, g.keys - first_key, HEAD);
        barrier(CLK_LOCAL_MEM_FENCE);
        float scores[4][KEYS / 8];
        FOR_QUERIES(i) FOR_KEYS(j) scores[i][j] = 0;
        _Pragma("unroll 2") for (int d = 0; d < (HEAD + 3) / 4; d++)
            FOR_QUERIES(i) FOR_KEYS(j) {
                const float4 a = queries[(down + 8 * i) * PITCH + d], b = rows[(across + 8 * j) * PITCH + d];
                scores[i][j] = a.w * b.w + (a.z * b.z + (a.y * b.y + (a.x * b.x + scores[i][j])));
            }
        FOR_QUERIES(i) {
            float most = -INFINITY;
            FOR_KEYS(j) {
                const uint query = min(first + down + 8 * i, g.queries - 1), key = first_key + across + 8 * j;
                scores[i][j] = key < g.keys ? SCORE(scores[i][j], query, key, 1) : -INFINITY;
                most = fmax(most, scores[i][j]);
            }
            shares[(down + 8 * i) * 8 + across] = most;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        load_rows(rows, ROW(v, V, first_key), g.layouts[V].across, KEYS, g.keys - first_key, VALUE_HEAD);
        FOR_QUERIES(i) {
            const float before = maximum[i];
            UNROLL for (int j = 0; j < 8; j++) maximum[i] = fmax(maximum[i], shares[(down + 8 * i) * 8 + j]);
            const float shift = SHIFT(maximum[i]), rescaling = op_exp(before - shift);
            total[i] *= rescaling;
            FOR_COLUMNS(c) out[i][c] *= rescaling;
            FOR_KEYS(j) total[i] += weights[(down + 8 * i) * WEIGHT_PITCH + across + 8 * j] = op_exp(scores[i][j] - shift);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        _Pragma("unroll 4") for (int j = 0; j < KEYS; j++)
            FOR_QUERIES(i) FOR_COLUMNS(c)
                out[i][c] += weights[(down + 8 * i) * WEIGHT_PITCH + j] * rows[j * PITCH + across + 8 * c];
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    FOR_QUERIES(i) shares[(down + 8 * i) * 8 + across] = total[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_QUERIES(i) {
        float sum = 0;
        UNROLL for (int j = 0; j < 8; j++) sum += shares[(down + 8 * i) * 8 + j];
        const float inverse = 1.0f / sum;
        const uint query = first + down + 8 * i;
        FOR_COLUMNS(c) {
            const float sums[4] = {out[i][c].x, out[i][c].y, out[i][c].z, out[i][c].w};
            UNROLL for (uint d = 0, column = (across + 8 * c) * 4; d < 4; d++, column++)
                if (query < g.queries && column < VALUE_HEAD) store_one(ROW(y, Y, query) + column, AVERAGE(sums[d], inverse));
        }
    }
}
