// What models do to a head of q or k: an RMS norm, and rope by their own cosines and sines. Element i of the first
// 2 * TURNED_PIECES pieces turns with that of the other half of them. Either step may be absent.
// It needs lib/exponents.glsl and lib/prologue.glsl.

layout(constant_id = 60) const uint TURNED_PIECES = 0;  // in each half
layout(constant_id = 61) const uint TABLE_PIECES = 1;   // of cosines: for one half, or for both
layout(constant_id = 62) const uint TABLE_TYPE = F32;
layout(constant_id = 63) const uint NORM_TYPE = ABSENT;

// All that one piece needs, so that its loads are under way together.
struct HeadPiece { Eight own, partner, ownWeights, partnerWeights, cosines, sines; };

uint partnerOf(uint piece) {
    return piece < TURNED_PIECES ? piece + TURNED_PIECES : piece < 2 * TURNED_PIECES ? piece - TURNED_PIECES : piece;
}

HeadPiece loadHeadPiece(Address head, uint type, Address weights, Address cosines, Address sines, uint piece) {
    HeadPiece found = HeadPiece(loadEight(head, piece, type), Eight(0), Eight(0), Eight(0), Eight(0), Eight(0));
    if (NORM_TYPE != ABSENT) found.ownWeights = loadEight(weights, piece, NORM_TYPE);
    if (TURNED_PIECES == 0) return found;
    found.partner = loadEight(head, partnerOf(piece), type);
    if (NORM_TYPE != ABSENT) found.partnerWeights = loadEight(weights, partnerOf(piece), NORM_TYPE);
    found.cosines = loadEight(cosines, piece % TABLE_PIECES, TABLE_TYPE);
    found.sines = loadEight(sines, piece % TABLE_PIECES, TABLE_TYPE);
    return found;
}

Eight normedAndTurned(HeadPiece found, uint piece, Norm norm) {
    Eight own = NORM_TYPE == ABSENT ? found.own : normalized(found.own, found.ownWeights, norm);
    if (piece >= 2 * TURNED_PIECES) return own;
    Eight partner = NORM_TYPE == ABSENT ? found.partner : normalized(found.partner, found.partnerWeights, norm);
    return matrixCompMult(own, found.cosines) + matrixCompMult(piece < TURNED_PIECES ? -partner : partner, found.sines);
}
