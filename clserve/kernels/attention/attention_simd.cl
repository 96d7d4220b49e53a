// Attention for CPUs. A vector's lanes are adjacent queries, so the softmax never reduces across lanes, and keys and
// values are read in place. Both products keep ROWS x VECTORS accumulators in registers, and a block stays in the L1 cache.
#include "attention/attention.cl"

#define QUERIES (VECTORS * WIDTH)
#define KEYS 64
#define PARTS ((VALUE_HEAD + ROWS - 1) / ROWS)
#define PART_START(part) min((part) * ROWS, VALUE_HEAD - ROWS)  // the last part overlaps its neighbour
#define FOR_VECTORS(n) UNROLL for (int n = 0; n < VECTORS; n++)
#define FOR_TILE(r, n) UNROLL for (int r = 0; r < ROWS; r++) FOR_VECTORS(n)

// A head's rows are too short and too far apart for the hardware prefetcher.
#define PREFETCH_ROW(tensor, which, index, length) \
    UNROLL for (int i = 0; i < length; i += LINE) PREFETCH(ROW(tensor, which, index) + i)

KERNEL attention_simd(ATTENTION_PARAMETERS, const grid work) {
    FOR_OUTER(block, work) {
        uint starts[TENSORS];
        const uint first = locate_block(block, g, starts) * QUERIES, last = g.queries - 1;
        floats queries[HEAD][VECTORS], scores[KEYS][VECTORS], out[PARTS * ROWS][VECTORS];
        floats acc[ROWS][VECTORS], maximum[VECTORS], total[VECTORS];
        _Pragma("nounroll") for (uint i = 0; i < QUERIES; i++) {
            global const float *from = ROW(q, Q, min(first + i, last));
            _Pragma("unroll 8") for (int d = 0; d < HEAD; d++) ((float *)queries[d])[i] = from[d];
        }
        for (int d = 0; d < PARTS * ROWS; d++) FOR_VECTORS(n) out[d][n] = 0;
        FOR_VECTORS(n) maximum[n] = -INFINITY, total[n] = 0;

        for (uint first_key = 0; first_key < g.keys; first_key += KEYS) {
            const uint keys = min(g.keys - first_key, (uint)KEYS);
            floats before[VECTORS], rescaling[VECTORS];
            FOR_VECTORS(n) before[n] = maximum[n];
            _Pragma("nounroll") for (uint j = 0; j < keys; j += ROWS) {
                global const float *from[ROWS];
                UNROLL for (int r = 0; r < ROWS; r++) from[r] = ROW(k, K, first_key + min(j + r, keys - 1));
                if (first == 0)
                    _Pragma("nounroll") for (uint key = first_key + j; key < first_key + j + ROWS; key++) {
                        PREFETCH_ROW(k, K, key + 2 * ROWS, HEAD);
                        PREFETCH_ROW(v, V, key, VALUE_HEAD);
                    }
                FOR_TILE(r, n) acc[r][n] = 0;
                _Pragma("unroll 2") for (size_t d = 0; d < HEAD; d++)
                    FOR_TILE(r, n) acc[r][n] = from[r][d] * queries[d][n] + acc[r][n];
                FOR_TILE(r, n) scores[j + r][n] = acc[r][n];
            }
            _Pragma("nounroll") for (uint j = 0; j < keys; j++)
                FOR_VECTORS(n) {
                    const uint query = min(first + n * WIDTH, last);
                    const floats s = scores[j][n] = SCORE(scores[j][n], first_key + j, query, g.queries - query);
                    maximum[n] = s > maximum[n] ? s : maximum[n];
                }
            floats shift[VECTORS], added[VECTORS];
            FOR_VECTORS(n) shift[n] = SHIFT(maximum[n]), added[n] = 0;
            _Pragma("nounroll") for (uint j = 0; j < keys; j++)
                FOR_VECTORS(n) added[n] += scores[j][n] = exp_of_negative(scores[j][n] - shift[n]);
            FOR_VECTORS(n) {
                rescaling[n] = exp_of_negative(before[n] - shift[n]);
                total[n] = total[n] * rescaling[n] + added[n];
            }

            _Pragma("nounroll") for (int part = 0; part < PARTS; part++) {
                global const float *from = ROW(v, V, first_key) + PART_START(part);
                if (first_key == 0)
                    _Pragma("nounroll") for (uint query = first + part; query < first + QUERIES; query += PARTS) {
                        PREFETCH_ROW(q, Q, query + QUERIES, HEAD);
                        PREFETCH_ROW(y, Y, query, VALUE_HEAD);
                    }
                FOR_TILE(r, n) acc[r][n] = 0;
                _Pragma("unroll 2") for (size_t j = 0; j < keys; j++, from += g.layouts[V].across)
                    FOR_TILE(r, n) acc[r][n] = from[r] * scores[j][n] + acc[r][n];
                FOR_TILE(r, n) out[part * ROWS + r][n] = out[part * ROWS + r][n] * rescaling[n] + acc[r][n];
            }
        }

        FOR_VECTORS(n) total[n] = 1.0f / total[n];
        for (int d = 0; d < PARTS * ROWS; d++) FOR_VECTORS(n) out[d][n] = AVERAGE(out[d][n], total[n]);
        _Pragma("nounroll") for (uint i = 0; i < min(g.queries - first, (uint)QUERIES); i++) {
            global OUT_TYPE *to = ROW(y, Y, first + i);
            _Pragma("nounroll") for (int part = 0; part < PARTS; part++)
                UNROLL for (int r = 0; r < ROWS; r++)
                    store_one(to + PART_START(part) + r, ((const float *)out[part * ROWS + r])[i]);
        }
    }
}
