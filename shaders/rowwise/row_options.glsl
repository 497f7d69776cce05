// An option is a number in place of an address, or, if its bit of PER_ROW is set, an array with one for each row.

layout(constant_id = 2) const uint PER_ROW = 0;

bool isPerRow(uint bit) { return (PER_ROW >> bit & 1) != 0; }
uint wordOption(Address option, uint bit) { return isPerRow(bit) ? Words(option).at[groupIndex()] : uint(option); }
float floatOption(Address option, uint bit) { return uintBitsToFloat(wordOption(option, bit)); }
