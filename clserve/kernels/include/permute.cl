// On NVIDIA. Each hexadecimal digit of `choice` picks one of the eight bytes, or with 8 added, that byte's sign.
FUNCTION uint permute(uint low, uint high, uint choice) {
    uint result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(choice));
    return result;
}
