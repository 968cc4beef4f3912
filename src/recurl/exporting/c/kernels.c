/* The arithmetic of exported policies. Blank lines part the functions, each of which calls only
   those above it; an export takes the ones that it needs. */

/* By the exponent's bits, which are those of 1 and 2 together: -ffast-math deletes isfinite. */
static int all_finite(const float *x, long n)
{
    static const float one = 1.0f, two = 2.0f;
    const unsigned char *a = (const unsigned char *)&one, *b = (const unsigned char *)&two;
    for (long i = 0; i < n; i++) {
        const unsigned char *bytes = (const unsigned char *)(x + i);
        int missing = 0;
        for (unsigned k = 0; k < sizeof(float); k++) missing |= (a[k] | b[k]) & ~bytes[k];
        if (!missing) return 0;
    }
    return 1;
}

/* Whether each x is a whole number from lowest to lowest + count - 1. */
static int all_codes(const float *x, const float *lowest, const float *count, long n)
{
    for (long i = 0; i < n; i++) {
        const float code = x[i] - lowest[i];
        if (code < 0.0f || code >= count[i] || code > (float)(long)code) return 0;
    }
    return 1;
}

static int any_allowed(const unsigned char *allowed, long n)
{
    for (long i = 0; i < n; i++)
        if (allowed[i]) return 1;
    return 0;
}

static void fill(float *y, float value, long n)
{
    for (long i = 0; i < n; i++) y[i] = value;
}

static void copy(float *y, const float *x, long n)
{
    for (long i = 0; i < n; i++) y[i] = x[i];
}

static void add_to(float *y, const float *x, long n)
{
    for (long i = 0; i < n; i++) y[i] += x[i];
}

static float clip(float x, float low, float high)
{
    return x < low ? low : x > high ? high : x;
}

static float logistic(float x)
{
    return 1.0f / (1.0f + expf(clip(-x, -80.0f, 80.0f)));
}

static float dot(const float *a, const float *b, long n)
{
    float sum = 0.0f;
    for (long i = 0; i < n; i++) sum += a[i] * b[i];
    return sum;
}

static void one_hot(float *y, const float *x, const float *lowest, const float *count, long n)
{
    for (long i = 0; i < n; y += (long)count[i++]) {
        fill(y, 0.0f, (long)count[i]);
        y[(long)(x[i] - lowest[i])] = 1.0f;
    }
}

/* y = (x - mean) / deviation, within the limit. Each entry has three constants: its mean as the sum
   of two floats, so that a large one loses nothing, and its deviation. */
static void standardize(float *y, const float *x, const float *constants, float limit, long n)
{
    for (long i = 0; i < n; i++, constants += 3)
        y[i] = clip((x[i] - constants[0] - constants[1]) / constants[2], -limit, limit);
}

/* Past the knee, y grows by only the slope. */
static void bend(float *y, float knee, float slope, long n)
{
    for (long i = 0; i < n; i++) {
        const float inside = clip(y[i], -knee, knee);
        y[i] = inside + slope * (y[i] - inside);
    }
}

/* y = W x + b. Eight outputs at a time lie interleaved in w, biases first, so that their sums stay
   in registers and vectorise without -ffast-math. The other outputs follow one by one. */
static void dense(float *y, const float *x, const float *w, long outputs, long inputs)
{
    for (long block = outputs / 8; block > 0; block--, y += 8) {
        float a[4], b[4];
        for (int k = 0; k < 4; k++) { a[k] = w[k]; b[k] = w[4 + k]; }
        w += 8;
        for (long i = 0; i < inputs; i++, w += 8) {
            const float v = x[i];
            a[0] += w[0] * v; a[1] += w[1] * v; a[2] += w[2] * v; a[3] += w[3] * v;
            b[0] += w[4] * v; b[1] += w[5] * v; b[2] += w[6] * v; b[3] += w[7] * v;
        }
        copy(y, a, 4);
        copy(y + 4, b, 4);
    }
    for (long k = 0; k < outputs % 8; k++, w += inputs + 1) y[k] = w[0] + dot(w + 1, x, inputs);
}

static void apply_relu(float *y, long n)
{
    for (long i = 0; i < n; i++) y[i] = y[i] > 0.0f ? y[i] : 0.0f;
}

static void apply_leaky_relu(float *y, long n)
{
    for (long i = 0; i < n; i++) y[i] = y[i] > 0.0f ? y[i] : 0.01f * y[i];
}

static void apply_elu(float *y, long n)
{
    for (long i = 0; i < n; i++) y[i] = y[i] > 0.0f ? y[i] : expm1f(y[i]);
}

static void apply_gelu(float *y, long n)
{
    for (long i = 0; i < n; i++) y[i] *= 0.5f * (1.0f + erff(0.70710678f * y[i]));
}

static void apply_silu(float *y, long n)
{
    for (long i = 0; i < n; i++) y[i] *= logistic(y[i]);
}

static void apply_sigmoid(float *y, long n)
{
    for (long i = 0; i < n; i++) y[i] = logistic(y[i]);
}

static void apply_tanh(float *y, long n)
{
    for (long i = 0; i < n; i++) y[i] = tanhf(y[i]);
}

/* w holds the gains, and then the biases. */
static void layer_norm(float *y, const float *x, const float *w, float epsilon, long n)
{
    float mean = 0.0f;
    for (long i = 0; i < n; i++) mean += x[i];
    mean /= (float)n;
    for (long i = 0; i < n; i++) y[i] = x[i] - mean;
    const float scale = 1.0f / sqrtf(dot(y, y, n) / (float)n + epsilon);
    for (long i = 0; i < n; i++) y[i] = y[i] * scale * w[i] + w[n + i];
}

static void gated(float *y, const float *x, const float *gate, const float *value, long n)
{
    for (long i = 0; i < n; i++) y[i] = x[i] + gate[i] * value[i];
}

/* `kept` has the n inputs of the step before, and then 1 if there was such a step. */
static void change(float *y, float *kept, const float *x, const float *gain, float limit, long n)
{
    for (long i = 0; i < n; i++) y[i] = (x[i] - kept[i]) * gain[i] * kept[n] / limit;
    apply_tanh(y, n);
    for (long i = 0; i < n; i++) y[i] *= limit;
    copy(kept, x, n);
    kept[n] = 1.0f;
}

static void dueling(float *y, const float *advantage, const float *value, long n)
{
    float sum = 0.0f;
    for (long i = 0; i < n; i++) sum += advantage[i];
    for (long i = 0; i < n; i++) y[i] = advantage[i] + (*value - sum / (float)n);
}

/* y holds n sums, n maxima and a count. These take in one more code, none of it negative. */
static void pool_add(float *y, const float *code, long n)
{
    for (long i = 0; i < n; i++) {
        y[i] += code[i];
        if (code[i] > y[n + i]) y[n + i] = code[i];
    }
    y[2 * n] += 1.0f;
}

static void pool_finish(float *y, long n)
{
    for (long i = 0; i < n && y[2 * n] > 0.0f; i++) y[i] /= y[2 * n];
    y[2 * n] = logf(1.0f + y[2 * n]);
}

/* Of n actions, leaves those that select a row of the list, which has `most` rows of `size` floats.
   If that would leave none, the first `otherwise` stay as they are. */
static void only_present(
    unsigned char *allowed, long n, const float *rows, long most, long size, long otherwise)
{
    int has_choice = 0;
    for (long i = 0; i < n && i < most; i++) has_choice |= allowed[i] && rows[i * size] > 0.5f;
    for (long i = 0; i < n; i++)
        if (has_choice ? i >= most || rows[i * size] <= 0.5f : i >= otherwise) allowed[i] = 0;
}

/* In the cells, x and r are the gates' sums from the input and from the last h. */
static void rnn_cell(float *h, const float *x, const float *r, long n)
{
    for (long i = 0; i < n; i++) h[i] = x[i] + r[i];
}

static void gru_cell(float *h, const float *x, const float *r, long n)
{
    for (long i = 0; i < n; i++) {
        const float fresh = tanhf(x[2 * n + i] + logistic(x[i] + r[i]) * r[2 * n + i]);
        h[i] = fresh + logistic(x[n + i] + r[n + i]) * (h[i] - fresh);
    }
}

static void lstm_cell(float *h, float *c, const float *x, const float *r, long n)
{
    for (long i = 0; i < n; i++) {
        const float written = logistic(x[i] + r[i]) * tanhf(x[2 * n + i] + r[2 * n + i]);
        c[i] = logistic(x[n + i] + r[n + i]) * c[i] + written;
        h[i] = logistic(x[3 * n + i] + r[3 * n + i]) * tanhf(c[i]);
    }
}

/* minGRU. */
static void blend(float *h, const float *keep, const float *candidate, long n)
{
    for (long i = 0; i < n; i++) h[i] = keep[i] * h[i] + (1.0f - keep[i]) * candidate[i];
}

/* LRU: h = l h + s drive, for n complex numbers with all their real parts first.
   `decay` holds l, and then the real s. */
static void rotation(float *h, const float *drive, const float *decay, long n)
{
    for (long i = 0; i < n; i++) {
        const float re = h[i], im = h[n + i];
        h[i] = decay[i] * re - decay[n + i] * im + decay[2 * n + i] * drive[i];
        h[n + i] = decay[i] * im + decay[n + i] * re + decay[2 * n + i] * drive[n + i];
    }
}

/* The gated delta rule. For each head, with q and k scaled to length 1:
   S = a S + b k (v - a S'k)'; y = S'q. The queries come before the values, and a before b. */
static void delta_rule(float *y, float *matrix, const float *q, const float *k, const float *gates,
                       float epsilon, long heads, long n)
{
    for (long head = 0; head < heads; head++, y += n, matrix += n * n, q += n, k += n) {
        const float *v = q + heads * n, decay = gates[head], strength = gates[heads + head];
        const float q_scale = 1.0f / sqrtf(dot(q, q, n) + epsilon);
        const float k_scale = 1.0f / sqrtf(dot(k, k, n) + epsilon);
        for (long j = 0; j < n; j++) {
            float *column = matrix + j * n;
            const float change = strength * (v[j] - decay * k_scale * dot(column, k, n)) * k_scale;
            for (long i = 0; i < n; i++) column[i] = decay * column[i] + change * k[i];
            y[j] = q_scale * dot(column, q, n);
        }
    }
}

/* Attention over the present step and up to `slots` earlier ones. x is the query, key and value.
   The cache holds how many steps count, the slot to write next, and then a ring of keys and
   values. `places` has a code for each distance. The softmax is taken in one pass. */
static void attention(float *y, float *cache, const float *x, const float *places, long heads,
                      long n, long slots)
{
    const long width = heads * n, length = (long)cache[0], next = (long)cache[1];
    float *ring = cache + 2;
    for (long at = 0; at < width; at += n) {
        float most = dot(x + at, x + width + at, n) + dot(x + at, places + at, n), total = 1.0f;
        copy(y + at, x + 2 * width + at, n);
        for (long back = 1; back <= length; back++) {
            const float *key = ring + (next - back + (back > next ? slots : 0)) * 2 * width + at;
            const float score = dot(x + at, key, n) + dot(x + at, places + back * width + at, n);
            const float lesser = expf(-fabsf(score - most));
            const float old = score > most ? lesser : 1.0f, own = score > most ? 1.0f : lesser;
            for (long i = 0; i < n; i++) y[at + i] = old * y[at + i] + own * key[width + i];
            total = old * total + own;
            most = score > most ? score : most;
        }
        for (long i = 0; i < n; i++) y[at + i] /= total;
    }
    copy(ring + next * 2 * width, x + width, 2 * width);
    cache[0] = (float)(length < slots ? length + 1 : slots);
    cache[1] = (float)(next + 1 < slots ? next + 1 : 0);
}

/* The first of the highest scores; if there is a mask, of those that it allows. */
static float argmax(const float *scores, const unsigned char *allowed, long n)
{
    long best = -1;
    for (long i = 0; i < n; i++)
        if ((!allowed || allowed[i]) && (best < 0 || scores[i] > scores[best])) best = i;
    return (float)best;
}

/* Scores 1 for the entries of the best of n combinations, each a row of k `columns`; else 0. */
static void best_combination(float *scores, long size, const float *values, const float *columns,
                             const unsigned char *allowed, long n, long k)
{
    long best = -1;
    for (long i = 0; i < n; i++) {
        int may = 1;
        for (long j = 0; allowed && j < k; j++) may = may && allowed[(long)columns[i * k + j]];
        if (may && (best < 0 || values[i] > values[best])) best = i;
    }
    for (long j = 0; j < size; j++) scores[j] = 0.0f;
    for (long j = 0; best >= 0 && j < k; j++) scores[(long)columns[best * k + j]] = 1.0f;
}
