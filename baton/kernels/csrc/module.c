/* baton.kernels.native. Tensors arrive as bare addresses, which the engine's CPU back end vouches for. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <string.h>

#include "scatter.h"
#include "tasks.h"

static const Variant *const VARIANTS[] = {
#ifdef __x86_64__
    &avx512_variant,
    &avx2_variant,
#endif
    &portable_variant,
    NULL,
};

static int to_variant(PyObject *name, void *result) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!text) return 0;
    for (const Variant *const *variant = VARIANTS; *variant; variant++)
        if (!strcmp(text, (*variant)->name) && (*variant)->runnable()) {
            *(const Variant **)result = *variant;
            return 1;
        }
    PyErr_Format(PyExc_ValueError, "this processor cannot run the variant %R", name);
    return 0;
}

static int to_address(PyObject *number, void *result) {
    void *address = PyLong_AsVoidPtr(number);
    memcpy(result, &address, sizeof address);
    return address || !PyErr_Occurred();
}

static PyObject *variants(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const Variant *const *variant = VARIANTS; names && *variant; variant++) {
        if (!(*variant)->runnable()) continue;
        PyObject *name = PyUnicode_FromString((*variant)->name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *lanes(PyObject *module, PyObject *name) {
    const Variant *variant;
    return to_variant(name, &variant) ? PyLong_FromLong(variant->lanes) : NULL;
}

static PyObject *lend(PyObject *module, PyObject *args) {
    int file;
    Py_buffer processors;
    long first, stop;
    if (!PyArg_ParseTuple(args, "iy*ll", &file, &processors, &first, &stop)) return NULL;
    bool done = start_lending(file, processors.buf, processors.len / sizeof(int), first, stop);
    PyObject *result = done ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
    PyBuffer_Release(&processors);
    return result;
}

static PyObject *claim(PyObject *module, PyObject *is_busy) {
    claim_cores(is_busy == Py_True);
    return Py_NewRef(Py_None);
}

#define ADDRESS(field) to_address, &job.field

/* A kernel with its operands. */
typedef struct Call {
    bool (*run)(const struct Call *);
    const Variant *variant;
    int threads;
    union {
        Linear Linear;
        Matmul Matmul;
        PackCodes PackCodes;
        LookUp LookUp;
        Mixture Mixture;
        Lora Lora;
        Norm Norm;
        WideNorm WideNorm;
        Activate Activate;
        Attention Attention;
        Recurrence Recurrence;
        Gate Gate;
    };
} Call;

/* Without the GIL. */
static bool run_calls(const char *calls, long count) {
    PyThreadState *state = PyEval_SaveThread();
    bool done = true;
    for (Call call; done && count--; calls += sizeof call) {
        memcpy(&call, calls, sizeof call);
        done = call.run(&call);
    }
    PyEval_RestoreThread(state);
    return done;
}

static PyObject *replay(PyObject *module, PyObject *calls) {
    char *bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(calls, &bytes, &size)) return NULL;
    return run_calls(bytes, size / sizeof(Call)) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

/* Define a function of (variant, threads, the job's fields), which runs the kernel, and returns the call as bytes. */
#define EXPORT(kernel, Job, format, ...)                                                                         \
    static bool run_##kernel(const Call *call) { return call->variant->kernel(&call->Job, call->threads); }      \
    static PyObject *kernel(PyObject *module, PyObject *args) {                                                  \
        Call call = {run_##kernel};                                                                              \
        Job job = {0};                                                                                           \
        if (!PyArg_ParseTuple(args, "O&i" format, to_variant, &call.variant, &call.threads, __VA_ARGS__))        \
            return NULL;                                                                                         \
        if (!call.variant->kernel) return PyErr_Format(PyExc_ValueError, "%s has no " #kernel, call.variant->name); \
        call.Job = job;                                                                                          \
        const char *bytes = (const char *)&call;                                                                 \
        return run_calls(bytes, 1) ? PyBytes_FromStringAndSize(bytes, sizeof call) : PyErr_NoMemory();           \
    }

#define ACTIVATION &job.activation.slope, &job.activation.cubic, &job.activation.offset, &job.activation.limit

EXPORT(linear, Linear, "O&O&O&l", ADDRESS(out), ADDRESS(x), ADDRESS(projection), &job.rows)
EXPORT(pack_integers, Matmul, "O&O&O&lLLL", ADDRESS(x), ADDRESS(w.panels), ADDRESS(w.units), &job.rows, &job.w.columns,
       &job.w.depth, &job.w.section)
EXPORT(pack_codes, PackCodes, "O&O&O&O&", ADDRESS(codes), ADDRESS(scales), ADDRESS(offsets), ADDRESS(projection))
EXPORT(look_up, LookUp, "O&O&O&l", ADDRESS(out), ADDRESS(outputs), ADDRESS(projection), &job.rows)
EXPORT(mixture, Mixture, "O&O&O&O&O&llp(ffff)O&O&", ADDRESS(out), ADDRESS(x), ADDRESS(router), ADDRESS(gate_up),
       ADDRESS(down), &job.rows, &job.active, &job.renormalised, ACTIVATION, ADDRESS(scored), ADDRESS(gains))
EXPORT(norm, Norm, "O&O&O&O&llff", ADDRESS(out), ADDRESS(x), ADDRESS(delta), ADDRESS(weight), &job.rows, &job.width,
       &job.eps, &job.factor)
EXPORT(wide_norm, WideNorm, "O&O&O&O&llllf", ADDRESS(qkv), ADDRESS(squares), ADDRESS(weights[0]), ADDRESS(weights[1]),
       &job.rows, &job.widths[0], &job.widths[1], &job.ranks, &job.eps)
EXPORT(activate, Activate, "O&O&ll(ffff)", ADDRESS(out), ADDRESS(x), &job.rows, &job.width, ACTIVATION)
EXPORT(add_lora, Lora, "O&O&O&O&O&O&O&llllllp", ADDRESS(out), ADDRESS(x), ADDRESS(slots), ADDRESS(a), ADDRESS(b),
       ADDRESS(ranks), ADDRESS(edges), &job.rows, &job.inputs, &job.outputs, &job.slot_count, &job.parts,
       &job.most_rank, &job.bfloat16)
EXPORT(attention, Attention, "O&O&O&O&O&O&O&O&O&llllllpifO&O&lffllp", ADDRESS(out), ADDRESS(qkv), ADDRESS(pages),
       ADDRESS(q_norm), ADDRESS(k_norm), ADDRESS(cos), ADDRESS(sin), ADDRESS(spans), ADDRESS(blocks), &job.span_count,
       &job.heads, &job.kv_heads, &job.head_dim, &job.block_size, &job.pool_slots, &job.bfloat16, &job.eight_bits,
       &job.eps, ADDRESS(query_scales), ADDRESS(sinks), &job.window, &job.scale, &job.cap, &job.angles,
       &job.kv_projections, &job.value_norm)
EXPORT(recurrence, Recurrence, "O&O&O&O&O&O&O&O&O&lllllllf", ADDRESS(out), ADDRESS(x), ADDRESS(gates), ADDRESS(states),
       ADDRESS(taps), ADDRESS(rates), ADDRESS(biases), ADDRESS(norm), ADDRESS(spans), &job.span_count, &job.slot_floats,
       &job.key_heads, &job.group, &job.key_dim, &job.value_dim, &job.tap_count, &job.eps)
EXPORT(gate, Gate, "O&O&O&lll", ADDRESS(out), ADDRESS(x), ADDRESS(gates), &job.rows, &job.width, &job.gate_width)

static PyMethodDef functions[] = {
    {"variants", variants, METH_NOARGS, "The variants that this processor can run, best first."},
    {"lanes", lanes, METH_O, "The floats in one of a variant's vectors."},
    {"scatter", scatter, METH_VARARGS, "Cut data into equal pieces, and put each where an int64 of the index says."},
    {"lend", lend, METH_VARARGS, "Have this thread's kernels borrow idle cores, and lend their own."},
    {"claim", claim, METH_O, "Say whether this thread needs its own cores."},
    {"replay", replay, METH_O, "Make again the calls whose results, joined, are given."},
    {"linear", linear, METH_VARARGS, NULL},
    {"pack_integers", pack_integers, METH_VARARGS, NULL},
    {"pack_codes", pack_codes, METH_VARARGS, NULL},
    {"look_up", look_up, METH_VARARGS, NULL},
    {"mixture", mixture, METH_VARARGS, NULL},
    {"norm", norm, METH_VARARGS, NULL},
    {"wide_norm", wide_norm, METH_VARARGS, NULL},
    {"activate", activate, METH_VARARGS, NULL},
    {"add_lora", add_lora, METH_VARARGS, NULL},
    {"attention", attention, METH_VARARGS, NULL},
    {"recurrence", recurrence, METH_VARARGS, NULL},
    {"gate", gate, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "baton.kernels.native", .m_methods = functions};

PyMODINIT_FUNC PyInit_native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntMacro(module, MOST_SECTION)) Py_CLEAR(module);
    return module;
}
