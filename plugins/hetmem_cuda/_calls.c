/* Calls a driver function whose address is known, in a tenth of the time that ctypes takes.
 *
 * Every argument is passed as a 64-bit word. On all the platforms that CUDA has, the first four go
 * in registers, so a function that takes fewer or narrower ones reads just what it needs.
 */

#include <Python.h>
#include <stdint.h>
#include <string.h>

#define MOST_ARGUMENTS 4

typedef int (*EntryPoint)(uint64_t, uint64_t, uint64_t, uint64_t);

static PyObject *call(PyObject *capsule, PyObject *const *arguments, Py_ssize_t count) {
    EntryPoint entry = (EntryPoint)PyCapsule_GetPointer(capsule, NULL);
    uint64_t words[MOST_ARGUMENTS] = {0};
    int status;
    if (count > MOST_ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "at most %d arguments", MOST_ARGUMENTS);
    for (Py_ssize_t k = 0; k < count; k++) {
        words[k] = PyLong_AsUnsignedLongLongMask(arguments[k]);
        if (words[k] == UINT64_MAX && PyErr_Occurred()) return NULL;
    }
    Py_BEGIN_ALLOW_THREADS
    status = entry(words[0], words[1], words[2], words[3]);
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(status);
}

static PyMethodDef call_definition = {
    "call", (PyCFunction)(void (*)(void))call, METH_FASTCALL, "Call it with ints, for its status."};

static PyObject *function(PyObject *module, PyObject *address) {
    void *entry = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return NULL;
    PyObject *capsule = PyCapsule_New(entry, NULL, NULL);
    if (!capsule) return NULL;
    PyObject *result = PyCFunction_New(&call_definition, capsule);
    Py_DECREF(capsule);
    return result;
}

/* The words of a packed launch, as `_packing.py` lays them out, and CU_LAUNCH_PARAM_*. */
enum { STREAM_WORD = 4, CONFIG_WORDS = 7, SIZE_WORD = 7, PARAMETERS_WORD = 8 };
enum { END = 0, BUFFER_POINTER = 1, BUFFER_SIZE = 2 };

/* `own` is the entry point and the stream, as bytes; and what takes all but the plain case. */
static PyObject *launch(PyObject *own, PyObject *bound) {
    if (PyTuple_CheckExact(bound) && PyTuple_GET_SIZE(bound) == 4 &&
        PyBytes_CheckExact(PyTuple_GET_ITEM(bound, 1)) && PyTuple_GET_ITEM(bound, 2) == Py_None &&
        PyBytes_GET_SIZE(PyTuple_GET_ITEM(bound, 1)) >= 8 * PARAMETERS_WORD) {
        const char *packed = PyBytes_AS_STRING(PyTuple_GET_ITEM(bound, 1));
        uint64_t function = PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(bound, 0));
        uint64_t given[2], config[CONFIG_WORDS];
        uint64_t extra[] = {BUFFER_POINTER, (uintptr_t)(packed + 8 * PARAMETERS_WORD), BUFFER_SIZE,
                            (uintptr_t)(packed + 8 * SIZE_WORD), END};
        int status;
        if (function == UINT64_MAX && PyErr_Occurred()) return NULL;
        memcpy(given, PyBytes_AS_STRING(PyTuple_GET_ITEM(own, 0)), sizeof given);
        memcpy(config, packed, sizeof config);
        config[STREAM_WORD] = given[1];
        Py_BEGIN_ALLOW_THREADS
        status = ((EntryPoint)(uintptr_t)given[0])((uintptr_t)config, function, 0, (uintptr_t)extra);
        Py_END_ALLOW_THREADS
        if (!status) Py_RETURN_NONE;
    }
    return PyObject_CallOneArg(PyTuple_GET_ITEM(own, 1), bound);
}

static PyMethodDef launch_definition = {"launch", launch, METH_O, "Launch what a program bound."};

static PyObject *launcher(PyObject *module, PyObject *arguments) {
    unsigned long long given[2];
    PyObject *otherwise;
    if (!PyArg_ParseTuple(arguments, "KKO", &given[0], &given[1], &otherwise)) return NULL;
    PyObject *own =
        Py_BuildValue("NO", PyBytes_FromStringAndSize((char *)given, sizeof given), otherwise);
    if (!own) return NULL;
    PyObject *result = PyCFunction_New(&launch_definition, own);
    Py_DECREF(own);
    return result;
}

static PyMethodDef methods[] = {
    {"function", function, METH_O, "The C function at an address."},
    {"launcher", launcher, METH_VARARGS, "A stream's launch, given cuLaunchKernelEx's address."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_calls", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__calls(void) { return PyModule_Create(&definition); }
