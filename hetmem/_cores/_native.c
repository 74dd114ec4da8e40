/* Python's way in to the team of threads, for copies and streams of kernels; and two quick answers
 * for the launch path. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "system.h"

#include "team.h"

#include "copy.h"
#include "stream.h"

static PyObject *copy(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    if (given != 7 || !PyTuple_Check(arguments[3]))
        return PyErr_Format(PyExc_TypeError, "copy takes 7 arguments, with the axes as a tuple");
    PyObject *axes = arguments[3];
    if (PyTuple_GET_SIZE(axes) > MAX_AXES) return PyErr_Format(PyExc_ValueError, "too many axes");
    long long number[7];
    for (int k = 0; k < 7; k++)
        if (k != 3 && (number[k] = PyLong_AsLongLong(arguments[k])) == -1 && PyErr_Occurred())
            return NULL;
    Copy job;
    job.target = (char *)(uintptr_t)number[0];
    job.source = (const char *)(uintptr_t)number[1];
    job.total = job.run = number[2];
    job.bypass_cache = number[5] != 0;
    job.axes = (int)PyTuple_GET_SIZE(axes);
    for (int axis = 0; axis < job.axes; axis++) {
        long long count, target_step, source_step;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(axes, axis), "LLL", &count, &target_step, &source_step))
            return NULL;
        job.total *= job.axis[axis].count = count;
        job.axis[axis].target_step = target_step;
        job.axis[axis].source_step = source_step;
    }
#ifdef X86
    job.bypass_cache = job.bypass_cache && has_avx2();
#endif
    Py_BEGIN_ALLOW_THREADS
    run_copy(&job, (int)Py_MIN(number[4], MAX_THREADS), (int)number[6]);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *address(PyObject *module, PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES)) return NULL;
    PyObject *result = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return result;
}

/* The start of NumPy's PyArrayObject. It is fixed for NumPy 2, so the build needs no headers. */
typedef struct {
    PyObject_HEAD
    char *data;
    int rank;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} Array;

enum { OWNS_DATA = 0x4, WRITABLE = 0x400 };

static PyObject *layout_key(PyObject *module, PyObject *given) {
    if (strcmp(Py_TYPE(given)->tp_name, "numpy.ndarray"))
        return PyErr_Format(PyExc_TypeError, "layout_key takes an ndarray");
    const Array *array = (Array *)given, *base = (Array *)array->base;
    int owned = array->flags & OWNS_DATA ||
                (base && Py_TYPE(array->base) == Py_TYPE(given) && base->flags & OWNS_DATA);
    const uintptr_t start[] = {
        (uintptr_t)array->data, (uintptr_t)array->dtype, (array->flags & WRITABLE) | owned};
    size_t axes = array->rank * sizeof(Py_ssize_t);
    PyObject *key = PyBytes_FromStringAndSize(NULL, sizeof start + 2 * axes);
    if (!key) return NULL;
    char *bytes = PyBytes_AS_STRING(key);
    memcpy(bytes, start, sizeof start);
    if (axes) {
        memcpy(bytes + sizeof start, array->shape, axes);
        memcpy(bytes + sizeof start + axes, array->strides, axes);
    }
    return key;
}

/* The last answer is kept, since making the int is most of the cost. The GIL guards it. */
static PyObject *get_ident(PyObject *module, PyObject *nothing) {
    static unsigned long last;
    static PyObject *answer;
    unsigned long ident = PyThread_get_thread_ident();
    if (!answer || ident != last) {
        PyObject *made = PyLong_FromUnsignedLong(ident);
        if (!made) return NULL;
        Py_XDECREF(answer);
        answer = made;
        last = ident;
    }
    return Py_NewRef(answer);
}

static void close_capsule(PyObject *capsule) { close_stream(PyCapsule_GetPointer(capsule, NULL)); }

static PyObject *new_stream(PyObject *module, PyObject *argument) {
    long threads = PyLong_AsLong(argument);
    if (threads == -1 && PyErr_Occurred()) return NULL;
    Stream *stream = open_stream((int)Py_MAX(1, Py_MIN(threads, MAX_THREADS)));
    return stream ? PyCapsule_New(stream, NULL, close_capsule) : PyErr_NoMemory();
}

static PyObject *launch(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    if (given != 3 || !PyTuple_Check(arguments[1]) || PyTuple_GET_SIZE(arguments[1]) < 6)
        return PyErr_Format(PyExc_TypeError, "launch takes a stream, a task and its scratch");
    Stream *stream = PyCapsule_GetPointer(arguments[0], NULL);
    PyObject *task = arguments[1], *timing = PyTuple_GET_ITEM(task, 4);
    Command command = {
        .work = (Work)(uintptr_t)PyLong_AsVoidPtr(PyTuple_GET_ITEM(task, 0)),
        .data = PyBytes_AsString(PyTuple_GET_ITEM(task, 1)),
        .count = PyLong_AsLongLong(PyTuple_GET_ITEM(task, 2)),
        .scratch_each = PyLong_AsLongLong(PyTuple_GET_ITEM(task, 3)),
        .bounded = PyTuple_GET_ITEM(task, 5) == Py_True,
        .held = {task, arguments[2]},
    };
    if (PyErr_Occurred()) return NULL;
    if (!PyByteArray_Check(timing) || PyByteArray_GET_SIZE(timing) != sizeof(Counter))
        return PyErr_Format(PyExc_TypeError, "a task's timing is a bytearray of 8 bytes");
    command.picoseconds = (Counter *)PyByteArray_AS_STRING(timing);
    if (command.scratch_each) {
        Py_buffer view;
        if (PyObject_GetBuffer(arguments[2], &view, PyBUF_WRITABLE)) return NULL;
        command.scratch = view.buf;
        PyBuffer_Release(&view);
    }
    if (give(stream, &command)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *follow(PyObject *module, PyObject *arguments) {
    PyObject *own, *other;
    long long number;
    if (!PyArg_ParseTuple(arguments, "OOL", &own, &other, &number)) return NULL;
    Stream *stream = PyCapsule_GetPointer(own, NULL);
    Command command = {.after = PyCapsule_GetPointer(other, NULL), .count = number, .held = {other}};
    if (PyErr_Occurred()) return NULL;
    if (give(stream, &command)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *pending(PyObject *module, PyObject *capsule) {
    Stream *stream = PyCapsule_GetPointer(capsule, NULL);
    if (!stream) return NULL;
    return PyLong_FromLongLong(counted(&stream->ended) == stream->given ? 0 : stream->given);
}

static PyObject *ended(PyObject *module, PyObject *capsule) {
    Stream *stream = PyCapsule_GetPointer(capsule, NULL);
    return stream ? PyLong_FromLongLong(counted(&stream->ended)) : NULL;
}

static PyObject *wait_until(PyObject *module, PyObject *arguments) {
    PyObject *capsule;
    long long number;
    if (!PyArg_ParseTuple(arguments, "OL", &capsule, &number)) return NULL;
    Stream *stream = PyCapsule_GetPointer(capsule, NULL);
    if (!stream) return NULL;
    Py_BEGIN_ALLOW_THREADS
    await_ended(stream, number);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *set_aside(PyObject *module, PyObject *count) {
    long cores = PyLong_AsLong(count);
    if (cores == -1 && PyErr_Occurred()) return NULL;
    store(&cores_aside, (int)cores);
    Py_RETURN_NONE;
}

static PyObject *rows_copier(PyObject *module, PyObject *nothing) {
    return PyLong_FromVoidPtr((void *)(uintptr_t)copy_rows);
}

static PyMethodDef methods[] = {
    {"copy", (PyCFunction)(void (*)(void))copy, METH_FASTCALL,
     "Copy runs of bytes along (count, target step, source step) axes."},
    {"address", address, METH_O, "The address of an array's first element."},
    {"layout_key", layout_key, METH_O, "Bytes that are equal for ndarrays that lie alike."},
    {"get_ident", get_ident, METH_NOARGS, "As threading.get_ident."},
    {"new_stream", new_stream, METH_O, "A stream whose tasks use up to this many threads."},
    {"launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL, "Run a task, or queue it."},
    {"follow", follow, METH_VARARGS, "Hold a stream until so many commands of another have ended."},
    {"pending", pending, METH_O, "The number of a stream's last command, or 0 if that has ended."},
    {"ended", ended, METH_O, "How many of a stream's commands have ended."},
    {"wait_until", wait_until, METH_VARARGS, "Block until so many commands of a stream have ended."},
    {"set_aside", set_aside, METH_O, "Have tasks from now on leave so many cores free."},
    {"rows_copier", rows_copier, METH_NOARGS, "The address of the task function that copies."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

static void start_afresh(void) {
    reset_team();
    generation++;
}

PyMODINIT_FUNC PyInit__native(void) {
    start_afresh();
    call_after_fork(start_afresh);
    return PyModule_Create(&definition);
}
