// The normal distribution's upper tail, to 1.2e-7 of its own value (the Chebyshev fit of erfc in Numerical Recipes).
float normalTail(float size) {
    const float FIT[10] = {0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
                           -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223};
    float z = min(size * 0.70710678, 16.0), t = 1.0 / (1.0 + 0.5 * z), sum = 0;
    UNROLL for (uint i = 0; i < 10; i++) sum = sum * t + FIT[i];
    return 0.5 * t * exp(sum - z * z);
}
