"""From the data that a user holds to the arrays that a compiled program takes.

In the order in which a call meets them:

    columns          one argument, from any library, as a NumPy or JAX array
    call             all the columns of a call, and the questions that planning asks of them
    arguments        a column as a metric sees it while it is planned: a type, without values
    classification   the classes of a classifier, and which reader each argument needs
    readers, scores  functions that check a column's values and encode them
    ids, slicers     the ids of groups, slices and units, as numbers
    batch            the encoded columns, with their masks and weights

Three words say how data is laid out. A row is an entry of the first axis, such as a sentence. An
observation is what has one label or target: a row, or a position in it such as a token. A cell is
one column of one observation, where there are several labels or outputs.
"""
