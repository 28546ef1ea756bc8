/* The Python face of the kernels. Every shape, stride and index is checked here, before any
 * kernel runs. Arrays come through the buffer protocol; `isa` indexes instruction_sets(),
 * and `dot` indexes dot_products(). */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <string.h>

#include "formats.h"

/* Taking the GIL back from a busy thread costs milliseconds, so short kernels keep it. */
static const double RELEASE_GIL_ABOVE_PRODUCTS = 4e6;
enum { MAX_SIZE = 1 << 24 }; /* keeps products of sizes far from overflow */

static const kernel_table *tables[MAX_TABLES];
static const dot_table *dots[MAX_TABLES];
static int num_tables, num_dots;

/* The buffers that a call has borrowed. After the first failure, further steps do nothing. */
typedef struct {
    Py_buffer views[10];
    int count;
    bool failed;
} call;

static bool require(call *c, bool condition, const char *rule) {
    if (!c->failed && !condition) {
        PyErr_SetString(PyExc_ValueError, rule);
        c->failed = true;
    }
    return !c->failed;
}

static Py_buffer *borrow(call *c, PyObject *array, int flags) {
    if (c->failed) return NULL;
    c->failed = PyObject_GetBuffer(array, &c->views[c->count], flags | PyBUF_FORMAT) < 0;
    return c->failed ? NULL : &c->views[c->count++];
}

static PyObject *finish(call *c) {
    while (c->count) PyBuffer_Release(&c->views[--c->count]);
    return c->failed ? NULL : Py_NewRef(Py_None);
}

/* A float32 vector (one row) or matrix whose rows are contiguous and do not overlap. */
static rows take_rows(call *c, PyObject *array, int flags) {
    const Py_buffer *v = borrow(c, array, flags | PyBUF_STRIDES);
    if (!v || !require(c, !strcmp(v->format, "f") && (v->ndim == 1 || v->ndim == 2),
                       "expected a float32 array of one or two dimensions"))
        return (rows){0};
    const idx count = v->ndim == 2 ? v->shape[0] : 1, cols = v->shape[v->ndim - 1];
    const idx stride_bytes = count > 1 ? v->strides[0] : cols * 4;
    require(c, (cols < 2 || v->strides[v->ndim - 1] == 4) && stride_bytes >= cols * 4 &&
                   stride_bytes % 4 == 0 && (uintptr_t)v->buf % 4 == 0,
            "rows must be contiguous, aligned and apart");
    return (rows){v->buf, count, cols, stride_bytes / 4};
}

static rows input(call *c, PyObject *array) { return take_rows(c, array, 0); }
static rows output(call *c, PyObject *array) { return take_rows(c, array, PyBUF_WRITABLE); }
static rows optional(call *c, PyObject *array) {
    return array == Py_None ? (rows){0} : input(c, array);
}
static bool shaped(rows m, idx count, idx cols) { return m.rows == count && m.cols == cols; }
static bool is_size(idx size) { return size > 0 && size <= MAX_SIZE; }

static const int32_t *take_ints(call *c, PyObject *array, idx *count) {
    const Py_buffer *v = borrow(c, array, PyBUF_C_CONTIGUOUS);
    if (!v || !require(c, !strcmp(v->format, "i"), "expected an int32 array")) return NULL;
    *count = v->len / 4;
    return v->buf;
}

static matrix take_matrix(call *c, PyObject *array, int flags, idx outputs, idx inputs, int type) {
    const Py_buffer *v = borrow(c, array, flags | PyBUF_C_CONTIGUOUS);
    if (!v || !require(c, type >= FP32 && type <= Q6_K && is_size(outputs) && is_size(inputs) &&
                              (!is_quantised(type) || inputs % format_of(type).run == 0),
                       "bad weight type or shape"))
        return (matrix){0};
    require(c, v->len == round_up(outputs, GROUP_COLUMNS) / LANES * panel_bytes(type, inputs) &&
                   (uintptr_t)v->buf % 4 == 0,
            "the packed weights do not have the size of this shape");
    return (matrix){v->buf, outputs, inputs, type};
}

static bool can_run(call *c, int isa, int threads) {
    require(c, isa >= 0 && isa < num_tables, "this processor lacks that instruction set");
    return require(c, threads > 0 && threads <= MAX_THREADS, "threads must be from 1 to 256");
}

#define RUN(kernel, args, num_rows, products_per_row)                                         \
    if (can_run(&c, isa, threads) && (num_rows) > 0) {                                        \
        const bool is_long = (double)(num_rows) * (products_per_row) > RELEASE_GIL_ABOVE_PRODUCTS; \
        PyThreadState *state = is_long ? PyEval_SaveThread() : NULL;                          \
        c.failed = !(kernel)(&args, threads);                                                 \
        if (state) PyEval_RestoreThread(state);                                               \
        if (c.failed) PyErr_NoMemory();                                                       \
    }                                                                                         \
    return finish(&c)

static PyObject *py_pack(PyObject *self, PyObject *args) {
    PyObject *source, *packed;
    idx outputs, inputs;
    int threads, type;
    call c = {0};
    if (!PyArg_ParseTuple(args, "iOOnni", &threads, &source, &packed, &outputs, &inputs, &type))
        return NULL;
    const matrix m = take_matrix(&c, packed, PyBUF_WRITABLE, outputs, inputs, type);
    const Py_buffer *from = borrow(&c, source, PyBUF_C_CONTIGUOUS);
    if (from && can_run(&c, 0, threads) &&
        require(&c, from->len == outputs * panel_bytes(type, inputs) / LANES, "the source has another size")) {
        PyThreadState *state = PyEval_SaveThread();
        pack_matrix(&m, from->buf, threads);
        PyEval_RestoreThread(state);
    }
    return finish(&c);
}

static PyObject *py_unpack_rows(PyObject *self, PyObject *args) {
    PyObject *packed, *indexes, *out;
    idx outputs, inputs, count = 0;
    int type;
    call c = {0};
    if (!PyArg_ParseTuple(args, "OnniOO", &packed, &outputs, &inputs, &type, &indexes, &out))
        return NULL;
    const matrix m = take_matrix(&c, packed, 0, outputs, inputs, type);
    const int32_t *wanted = take_ints(&c, indexes, &count);
    const Py_buffer *to = borrow(&c, out, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
    const idx size = item_bytes(is_quantised(type) ? FP32 : type);
    if (to) require(&c, to->len == count * inputs * size && (uintptr_t)to->buf % size == 0, "out has another size");
    for (idx i = 0; i < count; i++)
        if (require(&c, wanted[i] >= 0 && wanted[i] < outputs, "a row index is out of range"))
            unpack_row(&m, wanted[i], (char *)to->buf + i * inputs * size);
    return finish(&c);
}

static PyObject *py_linear(PyObject *self, PyObject *args) {
    PyObject *x, *packed, *bias, *residual, *out;
    idx outputs, inputs;
    int isa, dot, threads, type;
    call c = {0};
    if (!PyArg_ParseTuple(args, "iiiOOnniOOO", &isa, &dot, &threads, &x, &packed, &outputs, &inputs,
                          &type, &bias, &residual, &out))
        return NULL;
    const linear_args a = {input(&c, x), output(&c, out), optional(&c, bias), optional(&c, residual),
                           take_matrix(&c, packed, 0, outputs, inputs, type)};
    require(&c, a.x.cols == inputs && shaped(a.out, a.x.rows, outputs) &&
                    (bias == Py_None || shaped(a.bias, 1, outputs)) &&
                    (residual == Py_None || shaped(a.residual, a.x.rows, outputs)),
            "linear: shapes do not fit the weights");
    require(&c, dot >= 0 && dot < num_dots, "this processor lacks that dot product");
    RUN(is_quantised(type) ? dots[dot]->linear : tables[isa]->linear, a, a.x.rows, outputs * inputs);
}

static PyObject *py_rms_norm(PyObject *self, PyObject *args) {
    PyObject *x, *weight, *out;
    int isa, threads;
    float eps;
    call c = {0};
    if (!PyArg_ParseTuple(args, "iiOOfO", &isa, &threads, &x, &weight, &eps, &out)) return NULL;
    const norm_args a = {input(&c, x), input(&c, weight), output(&c, out), eps};
    require(&c, a.weight.rows == 1 && a.weight.cols > 0 && a.x.cols % a.weight.cols == 0 &&
                    shaped(a.out, a.x.rows, a.x.cols),
            "rms_norm: shapes do not fit the weights");
    RUN(tables[isa]->rms_norm, a, a.x.rows, a.x.cols);
}

static PyObject *py_gate(PyObject *self, PyObject *args) {
    PyObject *x, *gate, *out;
    int isa, threads, kind;
    float alpha = 0, limit = 0;
    call c = {0};
    if (!PyArg_ParseTuple(args, "iiOOiO|ff", &isa, &threads, &x, &gate, &kind, &out, &alpha, &limit))
        return NULL;
    const gate_args a = {input(&c, x), input(&c, gate), output(&c, out), kind, alpha, limit};
    require(&c, kind >= SILU && kind <= SOFT_CAP, "gate: there is no such activation");
    require(&c, shaped(a.gate, a.x.rows, a.x.cols) && shaped(a.out, a.x.rows, a.x.cols),
            "gate: shapes differ");
    RUN(tables[isa]->gate, a, a.x.rows, a.x.cols);
}

/* Spans must tile the rows, and name only pages of the cache. Returns the longest context. */
static idx check_spans(call *c, const attention_args *a, idx table_size) {
    idx next_row = 0, longest = 0;
    for (const span *s = a->spans; !c->failed && s < a->spans + a->num_spans; s++) {
        const idx length = (idx)s->first_position + s->num_rows;
        require(c, s->first_row == next_row && s->num_rows > 0 && s->first_position >= 0 &&
                       s->first_page >= 0 &&
                       s->first_page + ceil_div(length, PAGE_TOKENS) <= table_size,
                "attention: a span lies outside the rows or the page table");
        next_row += s->num_rows;
        longest = max_idx(longest, length);
    }
    require(c, next_row == a->q.rows, "attention: the spans do not cover the rows");
    for (idx i = 0; !c->failed && i < table_size; i++)
        require(c, a->table[i] >= 0 && a->table[i] < a->cache.rows,
                "attention: a page lies outside the cache");
    return longest;
}

static PyObject *py_attention(PyObject *self, PyObject *args) {
    PyObject *q, *k, *v, *cos, *sin, *cache, *spans, *table, *out, *sinks = Py_None;
    float scale = 0;
    idx size, reach = 0, span_ints = 0, table_size = 0;
    int isa, threads, kv;
    call c = {0};
    if (!PyArg_ParseTuple(args, "iiOOOOOOOOniO|nfO", &isa, &threads, &q, &k, &v, &cos, &sin, &cache,
                          &spans, &table, &size, &kv, &out, &reach, &scale, &sinks))
        return NULL;
    attention_args a = {input(&c, q), optional(&c, k), optional(&c, v), input(&c, cos), input(&c, sin),
                        output(&c, cache), output(&c, out), optional(&c, sinks),
                        (const span *)take_ints(&c, spans, &span_ints),
                        take_ints(&c, table, &table_size), 0, size, 0, reach, scale, kv};
    const idx count = a.q.rows;
    a.num_spans = span_ints / 4;
    require(&c, kv == FP32 || kv == FP16 || kv == Q8_0, "attention: pages cannot be of that type");
    require(&c, reach >= 0, "attention: the sliding window is negative");
    if (require(&c, size > 0 && size <= MAX_HEAD_SIZE, "attention: shapes do not fit the head size"))
        a.kv_heads = 4 * a.cache.cols / head_bytes(kv, size);
    const idx kv_cols = a.kv_heads * size;
    require(&c, kv_cols > 0 && a.q.cols > 0 && a.q.cols % kv_cols == 0 &&
                    (k == Py_None || (shaped(a.k, count, kv_cols) && shaped(a.v, count, kv_cols))) &&
                    (sinks == Py_None || shaped(a.sinks, 1, a.q.cols / size)) &&
                    shaped(a.out, count, a.q.cols) && a.cos.rows == count &&
                    2 * a.cos.cols <= size && shaped(a.sin, count, a.cos.cols) &&
                    4 * a.cache.cols == a.kv_heads * head_bytes(kv, size) && span_ints % 4 == 0,
            "attention: shapes do not fit the head size");
    if (!scale) a.scale = 1.0f / sqrtf((float)size);
    const idx longest = check_spans(&c, &a, table_size);
    RUN(tables[isa]->attention, a, count, 2 * min_idx(longest, reach ? reach : longest) * a.q.cols);
}

static PyObject *py_causal_conv(PyObject *self, PyObject *args) {
    PyObject *x, *weight, *state, *out;
    int isa, threads;
    call c = {0};
    if (!PyArg_ParseTuple(args, "iiOOOO", &isa, &threads, &x, &weight, &state, &out)) return NULL;
    const conv_args a = {input(&c, x), output(&c, out), input(&c, weight), output(&c, state)};
    require(&c, shaped(a.out, a.x.rows, a.x.cols) && a.weight.cols == a.x.cols &&
                    shaped(a.state, a.weight.rows - 1, a.x.cols),
            "causal_conv: shapes do not fit the weights");
    RUN(tables[isa]->causal_conv, a, a.x.rows, a.x.cols * a.weight.rows);
}

static PyObject *py_gdn(PyObject *self, PyObject *args) {
    PyObject *qkv, *decay, *beta, *a_log, *dt_bias, *state, *out;
    idx key_heads, key_size, value_size;
    int isa, threads;
    call c = {0};
    if (!PyArg_ParseTuple(args, "iiOOOOOOnnnO", &isa, &threads, &qkv, &decay, &beta, &a_log,
                          &dt_bias, &state, &key_heads, &key_size, &value_size, &out))
        return NULL;
    const gdn_args a = {input(&c, qkv), input(&c, decay), input(&c, beta), input(&c, a_log),
                        input(&c, dt_bias), output(&c, out), output(&c, state),
                        key_heads, key_size, value_size};
    const idx count = a.qkv.rows, heads = a.state.rows;
    require(&c, is_size(key_heads) && is_size(key_size) && is_size(value_size) && is_size(heads) &&
                    heads % key_heads == 0 && a.state.cols == key_size * round_up(value_size, STRIP) &&
                    a.qkv.cols == 2 * key_heads * key_size + heads * value_size &&
                    shaped(a.a, count, heads) && shaped(a.b, count, heads) &&
                    shaped(a.a_log, 1, heads) && shaped(a.dt_bias, 1, heads) &&
                    shaped(a.out, count, heads * value_size),
            "gdn: shapes do not fit the heads");
    RUN(tables[isa]->gdn, a, count, 3 * heads * a.state.cols);
}

static PyObject *list_names(bool of_dots) {
    const int count = of_dots ? num_dots : num_tables;
    PyObject *names = PyTuple_New(count);
    for (int i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(of_dots ? dots[i]->name : tables[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyObject *py_instruction_sets(PyObject *self, PyObject *unused) { return list_names(false); }
static PyObject *py_dot_products(PyObject *self, PyObject *unused) { return list_names(true); }

static PyMethodDef methods[] = {
    {"instruction_sets", py_instruction_sets, METH_NOARGS, NULL},
    {"dot_products", py_dot_products, METH_NOARGS, NULL},
    {"pack", py_pack, METH_VARARGS, NULL},
    {"unpack_rows", py_unpack_rows, METH_VARARGS, NULL},
    {"linear", py_linear, METH_VARARGS, NULL},
    {"rms_norm", py_rms_norm, METH_VARARGS, NULL},
    {"gate", py_gate, METH_VARARGS, NULL},
    {"attention", py_attention, METH_VARARGS, NULL},
    {"causal_conv", py_causal_conv, METH_VARARGS, NULL},
    {"gdn", py_gdn, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__native(void) {
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                        .m_size = -1, .m_methods = methods};
    num_tables = supported_tables(tables);
    num_dots = supported_dots(dots);
    return PyModule_Create(&module);
}
