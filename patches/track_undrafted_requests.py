"""Two fields on each request, which the worker sets after a prefill or an undrafted round.

`known_seq_len` saves a device sync for the length. `lacks_draft` says that the drafter wrote only
K and V, so the request has no first draft yet.
"""

from sgl_eagle.patching import InsertAfter, Patch, Prepend

RESET = """
    self.known_seq_len = None
    self.lacks_draft = False
"""

PATCH = Patch(
    purpose="Note a request's length, and its missing first draft, after an undrafted pass",
    versions=">=0.5.23,<=1.0.1",
    upstream="specific to sgl-eagle",
    edits=(
        InsertAfter(
            file="srt/managers/req.py",
            scope="Req.__init__",
            anchor="self.spec_verify_ct = 0",
            code=RESET,
        ),
        Prepend(file="srt/managers/req.py", scope="Req.reset_for_retract", code=RESET),
    ),
)
