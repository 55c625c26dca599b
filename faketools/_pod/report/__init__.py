"""What `fake_pod` gives its user: the figures of a dry run, and their report.

`pod` has the figures, and `text` words them. Whatever takes time to find, such as
`traffic` and the `bound` on time, is found when it is first asked for.
"""

from faketools._pod.report.pod import Pod, PodProgram

__all__ = ["Pod", "PodProgram"]
