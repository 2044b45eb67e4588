"""The one door for what users pass. Every public function reads its data here.

| Module    | Reads                                                                           |
| --------- | ------------------------------------------------------------------------------- |
| `arrays`  | One array, from a list, a tensor, a frame or a series                           |
| `frames`  | The names of columns, by which later frames and records are lined up            |
| `rows`    | A pytree of arrays with a leading row axis                                      |
| `loaders` | A stream of batches, into memory                                                |
| `reader`  | Any of those as the inputs of one model. Start here                             |
| `targets` | Targets, labels and masks                                                       |
| `chunks`  | Cuts rows into chunks of one size, pads them, and joins the results             |
| `made_up` | Makes up rows like the user's, for files that must hold none                    |

JAX may read a host array after the call that it was passed to has returned. So whatever goes on to
a compiled program leaves this package as a copy, and users may refill their buffers at once.
"""
