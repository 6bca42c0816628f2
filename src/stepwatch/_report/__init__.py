"""`stepwatch report` and `stepwatch compare`. Data flows one way, and so do imports:

    any log    -> a table of requests -+
    any scrape -> series --------------+-> Traffic -> findings -> document -> terminal, page
                                                               +-> JSON

`read` builds the values in `model`. `findings` and `compare` judge them, `wording` has the English,
and `views` shows the result.
"""
