// The operand lists of `wgmma`, which inline PTX needs spelled out for each N of the accumulator.
#pragma once

#define RAFTERS_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define RAFTERS_NAMES_24 RAFTERS_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define RAFTERS_NAMES_32 RAFTERS_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define RAFTERS_NAMES_40 RAFTERS_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define RAFTERS_NAMES_48 RAFTERS_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define RAFTERS_NAMES_56 RAFTERS_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define RAFTERS_NAMES_64 RAFTERS_NAMES_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define RAFTERS_NAMES_104                                            \
  RAFTERS_NAMES_64                                                   \
  ","                                                                \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95," \
  "%96,%97,%98,%99,%100,%101,%102,%103"
#define RAFTERS_NAMES_128                     \
  RAFTERS_NAMES_104                           \
  ",%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define RAFTERS_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define RAFTERS_EIGHT(i) RAFTERS_FOUR(i), RAFTERS_FOUR(i + 4)
#define RAFTERS_SIXTEEN(i) RAFTERS_EIGHT(i), RAFTERS_EIGHT(i + 8)
#define RAFTERS_VALUES_16 RAFTERS_SIXTEEN(0)
#define RAFTERS_VALUES_24 RAFTERS_VALUES_16, RAFTERS_EIGHT(16)
#define RAFTERS_VALUES_32 RAFTERS_VALUES_24, RAFTERS_EIGHT(24)
#define RAFTERS_VALUES_40 RAFTERS_VALUES_32, RAFTERS_EIGHT(32)
#define RAFTERS_VALUES_48 RAFTERS_VALUES_40, RAFTERS_EIGHT(40)
#define RAFTERS_VALUES_56 RAFTERS_VALUES_48, RAFTERS_EIGHT(48)
#define RAFTERS_VALUES_64 RAFTERS_VALUES_56, RAFTERS_EIGHT(56)
#define RAFTERS_VALUES_104 \
  RAFTERS_VALUES_64, RAFTERS_SIXTEEN(64), RAFTERS_SIXTEEN(80), RAFTERS_EIGHT(96)
#define RAFTERS_VALUES_128 RAFTERS_VALUES_104, RAFTERS_EIGHT(104), RAFTERS_SIXTEEN(112)

// For each supported N: N, a thread's values (also the first input's number), and six more inputs.
#define RAFTERS_EACH_N(EXPAND)                                      \
  EXPAND(32, 16, "%17", "%18", "%19", "%20", "%21", "%22");         \
  EXPAND(48, 24, "%25", "%26", "%27", "%28", "%29", "%30");         \
  EXPAND(64, 32, "%33", "%34", "%35", "%36", "%37", "%38");         \
  EXPAND(80, 40, "%41", "%42", "%43", "%44", "%45", "%46");         \
  EXPAND(96, 48, "%49", "%50", "%51", "%52", "%53", "%54");         \
  EXPAND(112, 56, "%57", "%58", "%59", "%60", "%61", "%62");        \
  EXPAND(128, 64, "%65", "%66", "%67", "%68", "%69", "%70");        \
  EXPAND(208, 104, "%105", "%106", "%107", "%108", "%109", "%110"); \
  EXPAND(256, 128, "%129", "%130", "%131", "%132", "%133", "%134");
