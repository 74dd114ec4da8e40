/* Calls a driver function whose address is known, in a tenth of the time that ctypes takes.
 *
 * Every argument is passed as a 64-bit word. On all the platforms that CUDA has, the first four go
 * in registers, so a function that takes fewer or narrower ones reads just what it needs.
 */

#include <Python.h>
#include <stdint.h>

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

static PyMethodDef methods[] = {
    {"function", function, METH_O, "The C function at an address."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_calls", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__calls(void) { return PyModule_Create(&definition); }
