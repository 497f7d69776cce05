// What attention_schedule.comp writes. Parts are counted for one query head, and lie as [query, head, part].

// One split of the keys, for one tile of a sequence's rows. `number` counts among the sequence's items.
struct Item { uint batch, number, splits, firstPart, firstQuery, queries, keyStart, keyEnd; };
const uint NO_SEQUENCE = 0xFFFFFFFFu;
const Item NO_ITEM = Item(NO_SEQUENCE, 0, 1, 0, 0, 1, 0, 0);

// A query whose result is in parts.
struct Merge { uint plane, query, firstPart, parts; };

layout(buffer_reference, buffer_reference_align = 16) buffer Items { Item at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer Merges { uint count, unused[3]; Merge at[]; };
