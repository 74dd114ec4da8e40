/* The product of two objects, for the compiled launch path. setup.py puts it in place of Python's.
 *
 * Python runs signal handlers while it multiplies ints of 2**30 or more, and mypyc aborts the
 * process if that raises. This never runs a handler for a product that can be a size or an address.
 */

#undef PyNumber_Multiply
#include <Python.h>

PyObject *hetmem_multiply(PyObject *left, PyObject *right) {
    if (PyLong_CheckExact(left) && PyLong_CheckExact(right)) {
        int left_overflows, right_overflows;
        long long a = PyLong_AsLongLongAndOverflow(left, &left_overflows);
        long long b = PyLong_AsLongLongAndOverflow(right, &right_overflows);
        if (!left_overflows && !right_overflows && fabs((double)a * (double)b) < 9e18)
            return PyLong_FromLongLong(a * b);
    }
    return PyNumber_Multiply(left, right);
}
