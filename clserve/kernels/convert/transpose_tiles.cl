// Transposes each image's rows x columns matrix on a GPU, through a tile in local memory.
#include "include/common.cl"
#include "include/storage.cl"

KERNEL transpose_tiles(global const IN_TYPE *restrict x, global OUT_TYPE *restrict y, const uint rows,
                       const uint columns, const divisor tiles_down, const divisor tiles_across) {
    local float tile[TILE][TILE + 1];
    uint image = get_group_id(0);
    const uint left = divmod(&image, tiles_across) * TILE, top = divmod(&image, tiles_down) * TILE;
    const uint fast = get_local_id(0) % TILE, slow = get_local_id(0) / TILE, start = image * rows * columns;

    UNROLL for (uint i = 0; i < TILE; i += GROUP_SIZE / TILE)
        if (top + slow + i < rows && left + fast < columns)
            tile[slow + i][fast] = load_one(x + (start + (top + slow + i) * columns + left + fast));
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (uint i = 0; i < TILE; i += GROUP_SIZE / TILE)
        if (left + slow + i < columns && top + fast < rows)
            store_one(y + (start + (left + slow + i) * rows + top + fast), tile[fast][slow + i]);
}
