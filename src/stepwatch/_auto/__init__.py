"""Instruments an app without an edit to its code, for `stepwatch.auto` and `stepwatch run`.

The app is imported first, and finds its dependencies as it would without us. So `channel`, `names`,
`settings` and `loading`, which run before that, import only the standard library and each other.
"""
