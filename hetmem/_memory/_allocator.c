/* An allocator for NumPy (NEP 49) that asks a Python function for each large block.

   It is in C because NumPy frees arrays while an exception is pending and while Python shuts down,
   when no Python callback may run. Freeing a block only drops the reference to its owner. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* NumPy's PyDataMem_Handler, and places in its table of functions. Both are fixed for NumPy 2, so
   the build needs no NumPy headers. */
typedef struct {
    char name[127];
    uint8_t version;
    void *context;
    void *(*malloc)(void *context, size_t size);
    void *(*calloc)(void *context, size_t count, size_t size);
    void *(*realloc)(void *context, void *pointer, size_t size);
    void (*free)(void *context, void *pointer, size_t size);
} Handler;

enum { ABI_VERSION = 0, SET_HANDLER = 304, DEFAULT_HANDLER = 306 };

typedef struct {
    Handler handler;
    PyObject *take;
    size_t least;
} Pooled;

static PyObject *(*set_handler)(PyObject *);
static Handler *ordinary;
static unsigned long main_thread;
/* By address, the owner and capacity of each block that an array has. It is never cleared, so an
   array that outlasts every module keeps its memory. The GIL guards it. */
static PyObject *loans;

/* NumPy may call with the GIL released, or with an exception pending. */
typedef struct {
    PyGILState_STATE gil;
    PyObject *type, *value, *traceback;
} Saved;

static Saved enter(void) {
    Saved saved = {.gil = PyGILState_Ensure()};
    PyErr_Fetch(&saved.type, &saved.value, &saved.traceback);
    return saved;
}

static void leave(Saved saved) {
    PyErr_Restore(saved.type, saved.value, saved.traceback);
    PyGILState_Release(saved.gil);
}

static int raise_again(void *error) {
    PyErr_SetObject((PyObject *)Py_TYPE((PyObject *)error), error);
    Py_DECREF((PyObject *)error);
    return -1;
}

/* An allocator cannot raise. A signal handler's exception, which only the main thread can get, is
   raised at its next bytecode instead. After any other, the array is an ordinary one. */
static void defer_error(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    int lacks_room = PyErr_GivenExceptionMatches(type, PyExc_MemoryError) ||
                     PyErr_GivenExceptionMatches(type, PyExc_RecursionError);
    if (lacks_room || PyThread_get_thread_ident() != main_thread ||
        Py_AddPendingCall(raise_again, error))
        Py_XDECREF(error);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
}

/* A page-aligned block from `take`, or NULL. */
static void *borrow(Pooled *pooled, size_t size) {
    if (size < pooled->least || size > PY_SSIZE_T_MAX) return NULL;
    Saved saved = enter();
    PyObject *owner, *address, *loan = NULL;
    Py_ssize_t capacity;
    PyObject *taken = PyObject_CallFunction(pooled->take, "n", (Py_ssize_t)size);
    void *pointer = NULL;
    if (taken && taken != Py_None &&
        PyArg_ParseTuple(taken, "OO!n", &owner, &PyLong_Type, &address, &capacity))
        loan = Py_BuildValue("On", owner, capacity);
    if (loan && !PyDict_SetItem(loans, address, loan)) pointer = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) defer_error();
    Py_XDECREF(loan);
    Py_XDECREF(taken);
    leave(saved);
    return pointer;
}

/* The capacity of a borrowed block, or 0 for any other. With `ends`, the block is given back. */
static size_t look_up(void *pointer, int ends) {
    if (!pointer || (uintptr_t)pointer % 4096) return 0;
    Saved saved = enter();
    PyObject *address = PyLong_FromVoidPtr(pointer);
    if (!address) Py_FatalError("hetmem has no memory left with which to free an array");
    PyObject *loan = PyDict_GetItem(loans, address);
    size_t size = loan ? PyLong_AsSize_t(PyTuple_GET_ITEM(loan, 1)) : 0;
    if (loan && ends) PyDict_DelItem(loans, address);
    Py_DECREF(address);
    leave(saved);
    return size;
}

static void *pooled_malloc(void *context, size_t size) {
    void *pointer = borrow(context, size);
    return pointer ? pointer : ordinary->malloc(ordinary->context, size);
}

static void *pooled_calloc(void *context, size_t count, size_t size) {
    void *pointer = size && count > SIZE_MAX / size ? NULL : borrow(context, count * size);
    if (!pointer) return ordinary->calloc(ordinary->context, count, size);
    return memset(pointer, 0, count * size);
}

static void *pooled_realloc(void *context, void *old, size_t size) {
    size_t had = look_up(old, 0);
    if (!had) return ordinary->realloc(ordinary->context, old, size);
    if (size <= had && size > had / 2) return old;
    void *pointer = borrow(context, size);
    if (!pointer) pointer = ordinary->realloc(ordinary->context, NULL, size);
    if (pointer) {
        memcpy(pointer, old, Py_MIN(had, size));
        look_up(old, 1);
    }
    return pointer;
}

static void pooled_free(void *context, void *pointer, size_t size) {
    if (!look_up(pointer, 1)) ordinary->free(ordinary->context, pointer, size);
}

static void destroy(PyObject *capsule) {
    Pooled *pooled = PyCapsule_GetPointer(capsule, "mem_handler");
    Py_DECREF(pooled->take);
    PyMem_Free(pooled);
}

static PyObject *handler(PyObject *module, PyObject *args) {
    PyObject *take;
    Py_ssize_t least;
    if (!PyArg_ParseTuple(args, "On", &take, &least)) return NULL;
    Pooled *pooled = PyMem_Malloc(sizeof *pooled);
    if (!pooled) return PyErr_NoMemory();
    *pooled = (Pooled){
        {"hetmem", 1, pooled, pooled_malloc, pooled_calloc, pooled_realloc, pooled_free},
        take,
        Py_MAX(least, 1),
    };
    PyObject *capsule = PyCapsule_New(pooled, "mem_handler", destroy);
    if (capsule)
        Py_INCREF(take);
    else
        PyMem_Free(pooled);
    return capsule;
}

static PyObject *swap(PyObject *module, PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, "mem_handler") ? set_handler(capsule) : NULL;
}

static PyObject *call_with(PyObject *module, PyObject *args) {
    PyObject *capsule, *function, *given;
    if (!PyArg_ParseTuple(args, "OOO!", &capsule, &function, &PyTuple_Type, &given)) return NULL;
    PyObject *before = swap(module, capsule);
    if (!before) return NULL;
    PyObject *result = PyObject_Call(function, given, NULL);
    Saved saved = enter();
    Py_XDECREF(set_handler(before));
    Py_DECREF(before);
    leave(saved);
    return result;
}

static PyMethodDef methods[] = {
    {"handler", handler, METH_VARARGS,
     "From `least` bytes up, it calls take(size) for an owner, an address and a capacity."},
    {"swap", swap, METH_O, "Give NumPy an allocator for this context, and return the last one."},
    {"call_with", call_with, METH_VARARGS,
     "Call a function under an allocator. No interrupt can leave that in place."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_allocator", .m_size = -1, .m_methods = methods};

static PyObject *attribute(const char *module, const char *name) {
    PyObject *found = PyImport_ImportModule(module);
    PyObject *value = found ? PyObject_GetAttrString(found, name) : NULL;
    Py_XDECREF(found);
    return value;
}

static int find_main_thread(void) {
    PyObject *function = attribute("threading", "main_thread");
    PyObject *thread = function ? PyObject_CallNoArgs(function) : NULL;
    PyObject *number = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    if (number) main_thread = PyLong_AsUnsignedLong(number);
    Py_XDECREF(function);
    Py_XDECREF(thread);
    Py_XDECREF(number);
    return !PyErr_Occurred();
}

PyMODINIT_FUNC PyInit__allocator(void) {
    PyObject *capsule = attribute("numpy._core._multiarray_umath", "_ARRAY_API");
    void **table = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    Py_XDECREF(capsule);
    if (!table) return NULL;
    if (((unsigned (*)(void))table[ABI_VERSION])() >> 24 != 2)
        return PyErr_Format(PyExc_ImportError, "hetmem's allocator was written for NumPy 2");
    set_handler = (PyObject * (*)(PyObject *)) table[SET_HANDLER];
    ordinary = PyCapsule_GetPointer(*(PyObject **)table[DEFAULT_HANDLER], "mem_handler");
    if (!ordinary || !find_main_thread() || !(loans = PyDict_New())) return NULL;
    return PyModule_Create(&definition);
}
