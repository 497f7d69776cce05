// A cache's lengths. The including kernel's push constants `p` give lengths, overflowed, tokens and capacity.

uint lengthOf(uint batch) { return WordsOut(p.lengths).at[batch]; }

bool hasRoom(uint filled) { return filled <= p.capacity - p.tokens; }

// Or tells the host that the sequence had too little room.
void advance(uint batch, uint filled) {
    if (hasRoom(filled)) WordsOut(p.lengths).at[batch] = filled + p.tokens;
    else Words2Out(p.overflowed).at[0] = uvec2(p.capacity, batch);
}
