// A cache's lengths. The including kernel's push constants `p` give lengths, overflowed and capacity.

// Token t of a ring lies in slot t % capacity, so only its count can run out. As in _plan/attention/arguments.py.
layout(constant_id = 22) const uint RING = 0;  // its capacity, if it is one
const uint NO_LIMIT = 1u << 29;

uint mostTokens() { return RING > 0 ? NO_LIMIT - 1 : p.capacity; }

uint slotOf(uint position) { return RING > 0 ? position % max(RING, 1) : position; }

uint lengthOf(uint batch) { return WordsOut(p.lengths).at[batch]; }

bool hasRoom(uint filled, uint tokens) { return filled <= mostTokens() - tokens; }

// Or tells the host that the sequence had too little room.
void advance(uint batch, uint filled, uint tokens) {
    if (hasRoom(filled, tokens)) WordsOut(p.lengths).at[batch] = filled + tokens;
    else Words2Out(p.overflowed).at[0] = uvec2(mostTokens(), batch);
}
