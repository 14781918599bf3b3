/* One call checks a batch and copies it to where a runtime reads it. It takes only a batch that
 * inputs.py would take as it is, and leaves every other to that module. */

#include <Python.h>
#include <stdint.h>
#include <string.h>

static const char PLAN[] = "trainmod.module._staging.plan";

typedef struct {
    Py_ssize_t position;
    long long size, ignored;
} Range;

typedef struct {
    PyObject *array_type;
    Py_ssize_t slot_count, range_count;
    Py_buffer *slots;
    Range *ranges;
} Plan;

static void free_plan(PyObject *capsule) {
    Plan *plan = PyCapsule_GetPointer(capsule, PLAN);
    for (Py_ssize_t i = 0; i < plan->slot_count; i++) PyBuffer_Release(&plan->slots[i]);
    Py_XDECREF(plan->array_type);
    PyMem_Free(plan->slots);
    PyMem_Free(plan->ranges);
    PyMem_Free(plan);
}

static int fail(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return 0;
}

static int fill_plan(Plan *plan, PyObject *slots, PyObject *ranges) {
    plan->slots = PyMem_Calloc(PyTuple_Size(slots) + 1, sizeof(Py_buffer));
    plan->ranges = PyMem_Calloc(PyTuple_Size(ranges) + 1, sizeof(Range));
    if (!plan->slots || !plan->ranges) return PyErr_NoMemory() != NULL;
    for (; plan->slot_count < PyTuple_Size(slots); plan->slot_count++)
        if (PyObject_GetBuffer(PyTuple_GetItem(slots, plan->slot_count),
                               &plan->slots[plan->slot_count],
                               PyBUF_WRITABLE | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0)
            return 0;
    for (; plan->range_count < PyTuple_Size(ranges); plan->range_count++) {
        Range *range = &plan->ranges[plan->range_count];
        PyObject *row = PyTuple_GetItem(ranges, plan->range_count);
        if (!PyTuple_Check(row)) return fail("a range is (position, size, ignored)");
        if (!PyArg_ParseTuple(row, "nLL", &range->position, &range->size, &range->ignored)) return 0;
        if (range->position < 0 || range->position >= plan->slot_count ||
            plan->slots[range->position].itemsize != sizeof(int64_t))
            return fail("a range must be that of an int64 slot");
    }
    return 1;
}

static PyObject *make_plan(PyObject *module, PyObject *args) {
    PyObject *array_type, *slots, *ranges;
    if (!PyArg_ParseTuple(args, "OO!O!", &array_type, &PyTuple_Type, &slots, &PyTuple_Type, &ranges))
        return NULL;
    Plan *plan = PyMem_Calloc(1, sizeof(Plan));
    if (!plan) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(plan, PLAN, free_plan);
    if (!capsule) {
        PyMem_Free(plan);
        return NULL;
    }
    plan->array_type = Py_NewRef(array_type);
    if (!fill_plan(plan, slots, ranges)) Py_CLEAR(capsule);
    return capsule;
}

/* Copies `array` into `slot` if it has the same type, shape and layout. Sets no exception. */
static int copy_if_alike(PyObject *array, const Py_buffer *slot) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) {
        PyErr_Clear();
        return 0;
    }
    int alike = view.ndim == slot->ndim && view.len == slot->len && !strcmp(view.format, slot->format);
    for (int axis = 0; alike && axis < view.ndim; axis++) alike = view.shape[axis] == slot->shape[axis];
    if (alike) memcpy(slot->buf, view.buf, view.len);
    PyBuffer_Release(&view);
    return alike;
}

static int is_in_range(const Range *range, const Py_buffer *slot) {
    const int64_t *index = slot->buf, *end = index + slot->len / sizeof(int64_t);
    for (; index < end; index++)
        if ((*index < 0 || *index >= range->size) && *index != range->ignored) return 0;
    return 1;
}

/* stage(plan, inputs) returns whether the slots now hold `inputs`, and those are valid. */
static PyObject *stage(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (given != 2) return PyErr_Format(PyExc_TypeError, "expected a plan and inputs");
    const Plan *plan = PyCapsule_GetPointer(args[0], PLAN);
    if (!plan) return NULL;
    if (!PyTuple_CheckExact(args[1]) && !PyList_CheckExact(args[1])) Py_RETURN_FALSE;
    PyObject *inputs = PySequence_Tuple(args[1]);
    if (!inputs) return NULL;
    int valid = PyTuple_Size(inputs) == plan->slot_count;
    for (Py_ssize_t i = 0; valid && i < plan->slot_count; i++) {
        PyObject *array = PyTuple_GetItem(inputs, i);
        valid = (PyObject *)Py_TYPE(array) == plan->array_type && copy_if_alike(array, &plan->slots[i]);
    }
    Py_DECREF(inputs);
    for (Py_ssize_t i = 0; valid && i < plan->range_count; i++)
        valid = is_in_range(&plan->ranges[i], &plan->slots[plan->ranges[i].position]);
    return PyBool_FromLong(valid);
}

static PyMethodDef functions[] = {
    {"plan", make_plan, METH_VARARGS, NULL},
    {"stage", (PyCFunction)(void (*)(void))stage, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_staging", NULL, 0, functions};

PyMODINIT_FUNC PyInit__staging(void) { return PyModuleDef_Init(&definition); }
