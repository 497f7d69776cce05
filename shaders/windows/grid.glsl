// Two images of up to three axes, with any strides. An invocation makes RUN elements of y, one below another.
// Vectors list the innermost axis first.

layout(constant_id = 1) const uint X_TYPE = F32;
layout(constant_id = 2) const uint Y_TYPE = F32;
layout(constant_id = 3) const bool CHANNELS_LAST = false;  // in y, so neighbouring invocations take those
layout(constant_id = 4) const uint RUN = 1;
layout(constant_id = 5) const uint RANK = 2;

layout(push_constant) uniform Arguments {
    Address x, y, first, second;  // each kernel says what the last two are
    uvec4 xSize, ySize;           // then the batch, and y's channels
    ivec4 xStrides, yStrides;     // then of the channels
    uvec4 numbers;                // each kernel says what these are
    int xBatchStride, yBatchStride;
} p;

uvec3 place;  // of this invocation's first element in y
uint channel, image;

// False past the last element.
bool findPlace() {
    image = groupIndex() * THREADS + gl_LocalInvocationIndex;
    place = uvec3(0);
    if (CHANNELS_LAST) channel = takeDigit(image, p.ySize.w);
    place.x = takeDigit(image, p.ySize.x);
    if (RANK > 1) place.y = RUN * takeDigit(image, ceilDiv(p.ySize.y, RUN));
    if (RANK > 2) place.z = takeDigit(image, p.ySize.z);
    if (!CHANNELS_LAST) channel = takeDigit(image, p.ySize.w);
    return image < p.xSize.w;
}

int64_t distanceTo(uvec3 at, uint channel, ivec4 strides, int batchStride) {
    i64vec4 distances = i64vec4(uvec4(at, channel)) * strides;
    return distances.x + distances.y + distances.z + distances.w + int64_t(image) * batchStride;
}

// Each counts elements.
int64_t placeInX(uvec3 at, uint channel) { return distanceTo(at, channel, p.xStrides, p.xBatchStride); }
int64_t placeInY(uint r) { return distanceTo(place, channel, p.yStrides, p.yBatchStride) + int64_t(r) * p.yStrides.y; }

float loadX(int64_t at) { return loadOne(p.x + Address(at * sizeOf(X_TYPE)), 0, X_TYPE); }

bool existsInY(uint r) { return r == 0 || place.y + r < p.ySize.y; }

void storeY(uint r, float value) {
    if (existsInY(r)) storeOne(p.y + Address(placeInY(r) * sizeOf(Y_TYPE)), 0, Y_TYPE, value);
}
